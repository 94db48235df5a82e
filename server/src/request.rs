//! A request to `/translate`, sent as JSON, as a form or in the query string.

use std::pin::Pin;
use std::str::FromStr;

use axum::body::{Body, HttpBody};
use axum::extract::{FromRequest, Multipart, Request};
use axum::http::{StatusCode, header};
use serde_json::{Map, Value};
use tokio::time::timeout;

use crate::limits::{BODY_KIBIBYTES, CLIENT_TIMEOUT};
use crate::refusal::Refusal;

const FIELDS: [&str; 8] = ["q", "source", "target", "format", "alternatives", "api_key", "beam_size", "alpha"];
/// Most clients read no answer until they have sent all, so this much of a body that is too large is read and dropped.
const DRAINED_BYTES: u64 = 64 << 20;

pub struct Fields(Map<String, Value>);

pub struct TranslationRequest {
    pub texts: Vec<String>,
    /// `q` was a list, and so the answer is one.
    pub is_list: bool,
    pub source: String,
    pub target: String,
    pub alternatives: usize,
    pub beam_size: Option<usize>,
    pub alpha: Option<f32>,
}

impl Fields {
    pub async fn read(request: Request) -> Result<Self, Refusal> {
        let (head, body) = request.into_parts();
        let waits_to_send = head.headers.contains_key(header::EXPECT);
        let too_slow = |_| {
            Refusal(StatusCode::REQUEST_TIMEOUT, format!("the body took over {} seconds", CLIENT_TIMEOUT.as_secs()))
        };
        let body = timeout(CLIENT_TIMEOUT, whole(body, waits_to_send)).await.map_err(too_slow)??;

        let mut fields = Self(Map::new());
        fields.add_form(head.uri.query().unwrap_or_default().as_bytes())?;
        let content_type = head.headers.get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        match content_type.and_then(|value| value.split(';').next()).unwrap_or_default().trim().to_lowercase().as_str()
        {
            _ if body.is_empty() => {}
            "application/json" => fields.add_json(&body)?,
            "application/x-www-form-urlencoded" => fields.add_form(&body)?,
            "multipart/form-data" => fields.add_multipart(Request::from_parts(head, body.into())).await?,
            _ => {
                let problem =
                    "send the Content-Type application/json, application/x-www-form-urlencoded or multipart/form-data";
                return Err(Refusal(StatusCode::UNSUPPORTED_MEDIA_TYPE, problem.into()));
            }
        }
        Ok(fields)
    }

    pub fn api_key(&self) -> Option<&str> {
        self.0.get("api_key")?.as_str()
    }

    pub fn into_request(mut self) -> Result<TranslationRequest, Refusal> {
        let is_list = self.0.get("q").is_some_and(Value::is_array);
        let texts = match self.0.remove("q") {
            Some(Value::Array(texts)) => texts.into_iter().map(|text| text_of("q", text)).collect::<Result<_, _>>()?,
            Some(text) => vec![text_of("q", text)?],
            None => return Err(missing("q")),
        };
        if self.text("format")?.is_some_and(|format| format != "text") {
            return Err(Refusal::bad_request("`format` can only be \"text\"; take the markup out first"));
        }
        let alpha = self.number::<f32>("alpha", "a number")?;
        if alpha.is_some_and(|alpha| !(0.0..=10.0).contains(&alpha)) {
            return Err(Refusal::bad_request("`alpha` must be from 0 to 10"));
        }
        Ok(TranslationRequest {
            texts,
            is_list,
            source: self.text("source")?.ok_or_else(|| missing("source"))?,
            target: self.text("target")?.ok_or_else(|| missing("target"))?,
            alternatives: self.number("alternatives", "a whole number")?.unwrap_or(0),
            beam_size: self.number("beam_size", "a whole number")?,
            alpha,
        })
    }

    fn add(&mut self, name: &str, value: Value) -> Result<(), Refusal> {
        // A field with no value asks for nothing.
        if value.is_null() || value == "" && name != "q" {
            return Ok(());
        }
        if !FIELDS.contains(&name) {
            let name = String::from_iter(name.chars().take(40));
            let hint = if name.starts_with('{') { "; JSON needs the Content-Type application/json" } else { "" };
            return Err(Refusal::bad_request(format!("`{name}` is not supported, only {}{hint}", FIELDS.join(", "))));
        }
        if self.0.insert(name.into(), value).is_some() {
            return Err(Refusal::bad_request(format!("`{name}` is given twice; several texts go in a JSON list")));
        }
        Ok(())
    }

    fn add_json(&mut self, body: &[u8]) -> Result<(), Refusal> {
        let object: Map<_, _> = serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))
            .map_err(|error| Refusal::bad_request(format!("the body is no JSON object: {error}")))?;
        object.into_iter().try_for_each(|(name, value)| self.add(&name, value))
    }

    fn add_form(&mut self, form: &[u8]) -> Result<(), Refusal> {
        // The parser would replace such bytes in silence.
        percent_encoding::percent_decode(form).decode_utf8().map_err(|_| not_utf8())?;
        form_urlencoded::parse(form).try_for_each(|(name, value)| self.add(&name, value.into()))
    }

    async fn add_multipart(&mut self, request: Request) -> Result<(), Refusal> {
        let mut parts = Multipart::from_request(request, &()).await.map_err(Refusal::bad_request)?;
        while let Some(part) = parts.next_field().await.map_err(Refusal::bad_request)? {
            let name = part.name().unwrap_or_default().to_owned();
            let bytes = part.bytes().await.map_err(Refusal::bad_request)?;
            self.add(&name, str::from_utf8(&bytes).map_err(|_| not_utf8())?.into())?;
        }
        Ok(())
    }

    fn text(&mut self, name: &str) -> Result<Option<String>, Refusal> {
        self.0.remove(name).map(|value| text_of(name, value)).transpose()
    }

    /// A form has its numbers as text.
    fn number<T: FromStr>(&mut self, name: &str, expected: &str) -> Result<Option<T>, Refusal> {
        let text = self.0.remove(name).map(|value| value.as_str().map_or_else(|| value.to_string(), String::from));
        let number = text.map(|text| text.parse()).transpose();
        number.map_err(|_| Refusal::bad_request(format!("`{name}` must be {expected}")))
    }
}

async fn whole(mut body: Body, waits_to_send: bool) -> Result<Vec<u8>, Refusal> {
    let limit = BODY_KIBIBYTES << 10;
    let too_large = || {
        Refusal(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the body is over the limit of {BODY_KIBIBYTES} KiB; send less at a time"),
        )
    };
    let declared = body.size_hint().lower();
    if declared > DRAINED_BYTES || declared > limit as u64 && waits_to_send {
        return Err(too_large());
    }
    let mut bytes = Vec::new();
    let mut length = 0;
    loop {
        let frame = std::future::poll_fn(|context| Pin::new(&mut body).poll_frame(context));
        let frame = if declared.max(length) > limit as u64 {
            timeout(CLIENT_TIMEOUT / 50, frame).await.ok().flatten()
        } else {
            frame.await
        };
        let Some(frame) = frame.filter(|_| length <= DRAINED_BYTES) else { break };
        let data = frame.map_err(|_| Refusal::bad_request("the body is cut short"))?.into_data().unwrap_or_default();
        length += data.len() as u64;
        if length <= limit as u64 {
            bytes.extend_from_slice(&data);
        }
    }
    if declared.max(length) > limit as u64 { Err(too_large()) } else { Ok(bytes) }
}

fn text_of(name: &str, value: Value) -> Result<String, Refusal> {
    match value {
        Value::String(text) if text.contains('\0') => {
            Err(Refusal::bad_request(format!("`{name}` holds a NUL character; remove it")))
        }
        Value::String(text) => Ok(text),
        _ => Err(Refusal::bad_request(format!("`{name}` must be text"))),
    }
}

fn missing(name: &str) -> Refusal {
    Refusal::bad_request(format!("Invalid request: missing {name} parameter"))
}

fn not_utf8() -> Refusal {
    Refusal::bad_request("the form is not valid UTF-8; encode it so")
}
