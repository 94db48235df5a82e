//! From a request to token ids, and from their hypotheses to the answer.

use std::sync::{Arc, mpsc};

use axum::body::Bytes;
use axum::http::StatusCode;
use lockstep_engine::description::Description;
use lockstep_engine::line_encoder::{lacks_tag, missing_tag_problem};
use lockstep_engine::paragraph::Paragraph;
use lockstep_spec::setting::{BEAM_SIZE, SOURCE_LANG, TARGET_LANG};
use lockstep_spec::{Languages, SourceOptions, TranslatorOptions};
use serde_json::{Value, json};
use tokio::sync::oneshot;

use crate::api_keys::ApiKeys;
use crate::batcher::{Batcher, Job, Results};
use crate::languages::Offer;
use crate::limits::{QUEUED_SENTENCES, SENTENCES_IN_A_REQUEST};
use crate::metrics::Metrics;
use crate::refusal::Refusal;
use crate::request::TranslationRequest;

pub struct Service {
    description: Description,
    options: TranslatorOptions,
    offer: Offer,
    queue: mpsc::Sender<Job>,
    /// The answer to `/languages`.
    pub listing: Bytes,
    pub keys: Option<ApiKeys>,
    pub metrics: Arc<Metrics>,
}

struct Encoded {
    paragraphs: Vec<Paragraph>,
    own: SourceOptions,
    options: TranslatorOptions,
    is_list: bool,
}

impl Service {
    pub fn new(
        batcher: &Batcher<'_>,
        languages: &Languages,
        keys: Option<ApiKeys>,
        queue: mpsc::Sender<Job>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let description = batcher.description.clone();
        let offer = Offer::new(&description.vocabulary, languages);
        if !offer.names_both_sides() {
            tracing::warn!(
                "/languages cannot list this model's pair, and any is accepted; pass {SOURCE_LANG} and {TARGET_LANG}"
            );
        }
        Self {
            description,
            options: batcher.options,
            listing: offer.listing().to_string().into(),
            offer,
            queue,
            keys,
            metrics,
        }
    }

    pub async fn translate(service: &Arc<Self>, request: TranslationRequest) -> Result<Value, Refusal> {
        let encoded = off_thread(service, |service| service.encode(request)).await?;
        let sources =
            Vec::from_iter(encoded.paragraphs.iter().flat_map(|text| text.sources(&encoded.options, encoded.own)));
        let mut results = Vec::new();
        if !sources.is_empty() {
            let queued = &service.metrics.queued_sentences;
            if queued.get() as usize + sources.len() > QUEUED_SENTENCES {
                return Err(Refusal::unavailable(format!(
                    "the queue has its limit of {QUEUED_SENTENCES} sentences; try again"
                )));
            }
            queued.add(sources.len() as i64);
            let (reply, answer) = oneshot::channel();
            drop(service.queue.send(Job { sources, reply }));
            results =
                answer.await.map_err(|_| Refusal::unavailable("the workers are being started again; try again"))?;
        }
        off_thread(service, move |service| service.answer(&encoded, results)).await
    }

    fn encode(&self, request: TranslationRequest) -> Result<Encoded, Refusal> {
        let vocabulary = &self.description.vocabulary;
        let tag_ids = &self.description.notes.source_tag_ids;
        let languages = self.offer.choose(&request.source, &request.target)?;
        let own = SourceOptions { language_id: vocabulary.target_language_id_in(&languages), ..self.search(&request)? };
        let segmenter = self.description.segmenter(Some(&request.source));
        let too_many = || {
            let problem = format!("`q` is over the limit of {SENTENCES_IN_A_REQUEST} sentences; send fewer at a time");
            Refusal(StatusCode::PAYLOAD_TOO_LARGE, problem)
        };
        let mut count = 0;
        let mut paragraphs = Vec::new();
        for (line, text) in (1..).zip(&request.texts) {
            let (texts, spacing) = segmenter.split(text);
            count += texts.len().max(1);
            if count > SENTENCES_IN_A_REQUEST {
                return Err(too_many());
            }
            let encode = |text: &String| match vocabulary
                .encode_in(&languages, text, "`q`", line)
                .map_err(Refusal::bad_request)?
            {
                ids if ids.len() > self.options.max_length => Err(Refusal::bad_request(format!(
                    "the sentence {:?}... has {} tokens, and the limit is {}; cut it into shorter ones",
                    String::from_iter(text.chars().take(40)),
                    ids.len(),
                    self.options.max_length
                ))),
                ids if lacks_tag(tag_ids, &ids) => {
                    Err(Refusal::bad_request(format!("`q` {}", missing_tag_problem(vocabulary, tag_ids))))
                }
                ids => Ok(ids),
            };
            paragraphs.push(Paragraph {
                line,
                sentences: texts.iter().map(encode).collect::<Result<_, _>>()?,
                spacing: Some(spacing),
            });
        }
        let options = TranslatorOptions { n_best: request.alternatives + 1, ..self.options };
        Ok(Encoded { paragraphs, own, options, is_list: request.is_list })
    }

    fn search(&self, request: &TranslationRequest) -> Result<SourceOptions, Refusal> {
        let TranslationRequest { beam_size, alpha, alternatives, .. } = *request;
        let widest = self.options.decode.beam_size;
        let beam = beam_size.unwrap_or(widest);
        if !(1..=widest).contains(&beam) {
            return Err(Refusal::bad_request(format!(
                "`beam_size` must be from 1 to {widest}, the server's {BEAM_SIZE}"
            )));
        }
        if alternatives >= beam {
            return Err(Refusal::bad_request(format!("`alternatives` must be below the beam size, which is {beam}")));
        }
        Ok(SourceOptions { beam_size, alpha, n_best: Some(alternatives + 1), ..SourceOptions::default() })
    }

    fn answer(
        &self,
        Encoded { paragraphs, options, is_list, .. }: &Encoded,
        results: Results,
    ) -> Result<Value, Refusal> {
        let mut results = results.into_iter();
        let mut best = Vec::new();
        let mut alternatives = Vec::new();
        for paragraph in paragraphs {
            let found = paragraph.translations(&mut results, &self.description.vocabulary, options);
            let mut found =
                found.ok_or_else(|| Refusal(StatusCode::INTERNAL_SERVER_ERROR, "the model's scores are NaN".into()))?;
            self.metrics.cut_translations.inc_by(found[0].is_cut.into());
            best.push(Value::from(found.remove(0).text));
            alternatives.push(Value::from_iter(found.into_iter().map(|other| other.text)));
        }
        let shaped = |mut values: Vec<Value>| if *is_list { values.into() } else { values.swap_remove(0) };
        let mut answer = json!({ "translatedText": shaped(best) });
        if options.n_best > 1 {
            answer["alternatives"] = shaped(alternatives);
        }
        Ok(answer)
    }
}

/// A long text takes long enough to hold up the other connections.
async fn off_thread<T: Send + 'static>(
    service: &Arc<Service>,
    work: impl FnOnce(&Service) -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let service = Arc::clone(service);
    let outcome = tokio::task::spawn_blocking(move || work(&service)).await;
    outcome
        .unwrap_or_else(|_| Err(Refusal(StatusCode::INTERNAL_SERVER_ERROR, "this text met an internal error".into())))
}
