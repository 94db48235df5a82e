//! All of a stored model but its weights: how it reads text, and how it searches.

use lockstep_checkpoint::Model;
use lockstep_spec::config_file::ModelNotes;
use lockstep_spec::{Ensemble, Languages, ModelSpec, SearchRequest, TranslatorOptions};
use lockstep_text::{Segmenter, Side, Vocabulary};

use crate::line_encoder::LineEncoder;
use crate::{Error, check_options, vocabulary};

/// An ensemble reads text and searches as its first member does.
#[derive(Clone)]
pub struct Description {
    pub spec: ModelSpec,
    pub ensemble: Ensemble,
    pub vocabulary: Vocabulary,
    pub notes: ModelNotes,
    /// Every translation starts with this, in a model that marks its target's language so.
    language_id: Option<u32>,
}

impl Description {
    pub fn new(spec: ModelSpec, vocabulary: Vocabulary, notes: ModelNotes) -> Self {
        Self { spec, ensemble: spec.into(), language_id: vocabulary.target_language_id(), vocabulary, notes }
    }

    /// With `ids`, lines are token ids and the model needs no tokenizer. `languages` win over the model's own.
    pub fn read(model: &Model, ids: bool, languages: &Languages) -> Result<Self, Error> {
        Self::of_ensemble(std::slice::from_ref(model), ids, languages)
    }

    /// As [`Self::read`], for one model or more.
    pub fn of_ensemble(models: &[Model], ids: bool, languages: &Languages) -> Result<Self, Error> {
        let description = Self::of_members(models, ids, languages)?;
        description.vocabulary.require_languages()?;
        Ok(description)
    }

    /// As [`Self::of_ensemble`], where each sentence names the languages that are still open.
    pub fn for_any_language(models: &[Model], languages: &Languages) -> Result<Self, Error> {
        let mut description = Self::of_members(models, false, languages)?;
        // The plan needs only to know that some id is forced.
        let target = description.vocabulary.language_codes(Side::Target).pop();
        description.language_id =
            description.vocabulary.target_language_id_in(&Languages { target, ..Languages::default() });
        Ok(description)
    }

    fn of_members(models: &[Model], ids: bool, languages: &Languages) -> Result<Self, Error> {
        if models.len() > Ensemble::MAX_MEMBERS {
            return Err(Error::TooManyModels { count: models.len() });
        }
        let first = Self::of_one(&models[0], ids, languages)?;
        let mut members = vec![first.spec];
        for model in &models[1..] {
            let other = Self::of_one(model, ids, languages)?;
            if let Some(difference) = first.difference_from(&other) {
                let [first, other] = [&models[0], model].map(|model| model.folder().into());
                return Err(Error::UnlikeModels { first, other, difference });
            }
            members.push(other.spec);
        }
        Ok(Self { ensemble: Ensemble::new(members), ..first })
    }

    fn of_one(model: &Model, ids: bool, languages: &Languages) -> Result<Self, Error> {
        let spec = model.spec()?;
        let notes = model.notes()?;
        let own = || -> Result<_, Error> {
            Ok(vocabulary::of_model(model, spec)?.map(|own| own.with_languages(languages)).transpose()?)
        };
        if ids {
            let own = if notes.imported.is_some() { own()? } else { None };
            if own.is_none() && notes.imported.is_some() && languages.target.is_some() {
                return Err(Error::NoLanguageIds { model: model.folder().into() });
            }
            let language_id = own.and_then(|own| own.target_language_id());
            return Ok(Self { language_id, ..Self::new(spec, vocabulary::ids_of(spec), notes) });
        }
        let vocabulary = own()?.ok_or_else(|| Error::NoTokenizer { model: model.folder().into() })?;
        Ok(Self::new(spec, vocabulary, notes))
    }

    /// What keeps two models out of one ensemble.
    fn difference_from(&self, other: &Self) -> Option<&'static str> {
        let ids = |spec: ModelSpec| (spec.vocab_sizes(), spec.special_tokens());
        if ids(self.spec) != ids(other.spec) || !self.vocabulary.same_as(&other.vocabulary) {
            return Some("vocabularies or languages; train them from one prepared corpus, or with one vocabulary file");
        }
        let is_quantized_alike = self.spec.variant.quantization == other.spec.variant.quantization;
        (!is_quantized_alike).then_some("quantization; take models that are quantized alike, or not at all")
    }

    /// For sources in `language`, or else in the model's own.
    pub fn segmenter(&self, language: Option<&str>) -> Segmenter {
        let own = self.vocabulary.language_codes(Side::Source);
        let own = own.first().filter(|_| own.len() == 1).map(String::as_str);
        Segmenter::new(language.or(own), !self.notes.source_tag_ids.is_empty())
    }

    pub fn line_encoder(&self) -> LineEncoder {
        LineEncoder::new(self.vocabulary.clone(), self.notes.source_tag_ids.clone())
    }

    /// The model's own search, with the changes of `request`.
    pub fn search(&self, request: &SearchRequest) -> Result<TranslatorOptions, Error> {
        let options = request.options(self.spec, self.notes.imported.as_ref(), self.language_id);
        let mut options = options.map_err(Error::GenerationSettings)?;
        self.ensemble.members().iter().for_each(|&member| options.keep_within_positions(member));
        check_options(&options)?;
        Ok(options)
    }

    pub fn warn_of_ignored_settings(&self) {
        let ignored = self.notes.imported.as_ref().map(|imported| imported.ignored_settings(self.spec));
        if let Some(ignored) = ignored.filter(|ignored| !ignored.is_empty()) {
            tracing::warn!(
                "the search does not follow these of the model's generation settings: {}",
                ignored.join(", ")
            );
        }
    }
}
