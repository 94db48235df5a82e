use std::path::Path;

use axum::http::StatusCode;
use lockstep_coordinator::Error;
use lockstep_spec::setting::API_KEY_FILE;
use lockstep_text::read_text_file;
use subtle::ConstantTimeEq;

use crate::refusal::Refusal;

pub struct ApiKeys(Vec<String>);

impl ApiKeys {
    /// A key on each line that is neither blank nor a comment.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text_file(path)?;
        let keys = Vec::from_iter(
            text.split(['\n', '\r'])
                .map(str::trim)
                .filter(|key| !key.is_empty() && !key.starts_with('#'))
                .map(String::from),
        );
        if keys.is_empty() {
            return Err(Error::Refused(format!(
                "{API_KEY_FILE} {} has no key; write one on each line",
                path.display()
            )));
        }
        Ok(Self(keys))
    }

    pub fn check(&self, given: Option<&str>) -> Result<(), Refusal> {
        let problem = match given {
            None | Some("") => "this server needs an `api_key`",
            Some(given) if self.0.iter().any(|key| key.as_bytes().ct_eq(given.as_bytes()).into()) => return Ok(()),
            Some(_) => "Invalid API key",
        };
        Err(Refusal(StatusCode::FORBIDDEN, problem.into()))
    }
}
