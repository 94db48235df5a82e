//! Where a run's model and vocabulary come from: its own newest checkpoint, a model to fine-tune, or nowhere.

use std::collections::BTreeSet;
use std::path::PathBuf;

use lockstep_checkpoint::{Model, Run, TrainerState};
use lockstep_engine::description::Description;
use lockstep_engine::weights::check_finite;
use lockstep_engine::{check_options, vocabulary};
use lockstep_graph::Role;
use lockstep_model::weights;
use lockstep_protocol::Start;
use lockstep_spec::config_file::ModelNotes;
use lockstep_spec::layers::{self, Conflict, Layer, Merged, TrainSettings, merge};
use lockstep_spec::setting::{
    ADD_TOKENS, FREEZE, IDS, INIT_FROM, LORA_RANK, MAX_LENGTH, MODEL_DIR, SOURCE_LANG, SOURCE_PREFIX, TARGET_LANG,
    VOCAB_FILE,
};
use lockstep_spec::{ModelSpec, Progress, Recipe, SearchRequest, TranslatorOptions};
use lockstep_text::Vocabulary;

use super::TrainConfig;
use super::resume::start_anew;
use crate::corpus::CorpusConfig;
use crate::error::{Error, refuse};

pub struct Origin {
    /// For a new model, with a stand-in for the size of its vocabulary.
    pub model: ModelSpec,
    /// The weights come with the quantization ranges that `model` calls for.
    has_ranges: bool,
    existing: Option<Existing>,
}

struct Existing {
    folder: PathBuf,
    description: Description,
    /// Only when resuming.
    trainer_state: Option<TrainerState>,
}

impl Origin {
    /// Also merges the settings, and refuses those that contradict an existing model.
    pub fn find(config: &TrainConfig, run: &Run) -> Result<(Self, TrainSettings), Error> {
        let (origin, mut settings) = if let Some(checkpoint) = run.newest_good()? {
            Self::existing(config, checkpoint.model(), Some(checkpoint.trainer_state()?))?
        } else if let Some(path) = &config.init_from {
            let stored = Model::open(path)?;
            let found = Self::existing(config, &stored, None)?;
            check_finite(&stored, stored.spec()?, "start from another model")?;
            found
        } else {
            let merged = merge(&config.asked, config.preset_layer(), layers::Origin::RandomWeights);
            let Merged { settings, model } = merged.or_else(|conflict| refuse!("{conflict}"))?;
            (Self { model, has_ranges: false, existing: None }, settings)
        };
        check_frozen(&settings, origin.model)?;
        let positions = origin.model.within_positions(settings.max_length);
        if positions < settings.max_length {
            refuse!("the model has only {positions} positions; lower {MAX_LENGTH} from {}", settings.max_length);
        }
        let steps_between_evals = settings.steps_between_evals.unwrap_or(settings.steps_between_checkpoints);
        let has_test_set = !config.test_sets.is_empty() || settings.validation_pairs > 0;
        settings.steps_between_evals = has_test_set.then_some(steps_between_evals);
        Ok((origin, settings))
    }

    fn existing(
        config: &TrainConfig,
        stored: &Model,
        trainer_state: Option<TrainerState>,
    ) -> Result<(Self, TrainSettings), Error> {
        let own = stored.spec()?;
        let origin = match &trainer_state {
            Some(state) => layers::Origin::Checkpoint { model: own, run: &state.settings, retention: state.retention },
            None => layers::Origin::Model(own),
        };
        let resumes = trainer_state.is_some();
        let notes = stored.notes()?;
        let fine_tuning = notes.imported.as_ref().map(|imported| Layer::for_fine_tuning(imported, own, &config.asked));
        let defaults = config.preset_layer().over(fine_tuning.unwrap_or_default());
        let Merged { settings, model } = match merge(&config.asked, defaults, origin) {
            Ok(merged) => merged,
            Err(conflict @ Conflict::OtherModel(_)) => refuse!(
                "{} is another model than the flags ask for: {conflict}; {}",
                stored.folder().display(),
                remedy(resumes)
            ),
            Err(conflict @ Conflict::OtherRun(_)) => {
                refuse!("{} was trained with {conflict}. {}", config.run_folder.display(), start_anew())
            }
            Err(conflict) => refuse!("{conflict}"),
        };

        let layers = |spec: ModelSpec| format!("{}+{}", spec.encoder_layers, spec.decoder_layers);
        if layers(model) != layers(own) {
            if settings.lora_rank.is_some() {
                refuse!("{LORA_RANK} adapts a whole model; leave out it or the smaller number of layers");
            }
            tracing::info!(
                "taking the first {} of the {} layers of {}",
                layers(model),
                layers(own),
                stored.folder().display()
            );
        }
        let observes_later = !resumes && settings.quantize_start > 1;
        let has_ranges =
            model.variant.quantization.is_some() && !observes_later && ranges(model).is_subset(&ranges(own));
        let vocabulary = existing_vocabulary(&config.corpus, stored, model, resumes)?;
        let vocabulary = if resumes { vocabulary } else { vocabulary.reserving(&config.corpus.reserved()) };
        let is_grown = model.grown_to(vocabulary.sizes()) != model;
        if settings.lora_rank.is_some() && !resumes && (is_grown || !config.corpus.added_tokens.is_empty()) {
            refuse!("{LORA_RANK} freezes the embedding, which new tokens need trained; leave out it or {ADD_TOKENS}");
        }
        let model = model.grown_to(vocabulary.sizes());
        model.check().or_else(|problem| refuse!("{problem}; give fewer {ADD_TOKENS}"))?;
        let description = Description::new(model, vocabulary, notes);
        let existing = Some(Existing { folder: stored.folder().into(), description, trainer_state });
        Ok((Self { model, has_ranges, existing }, settings))
    }

    pub fn trainer_state(&self) -> Option<&TrainerState> {
        self.existing.as_ref()?.trainer_state.as_ref()
    }

    /// A new LoRA run gets its own copy of the model here.
    pub fn start(&self, run: &Run, recipe: &Recipe) -> Result<Start, Error> {
        Ok(match &self.existing {
            None => Start::RandomWeights,
            Some(Existing { folder, trainer_state: Some(_), .. }) => Start::Checkpoint(folder.clone()),
            Some(Existing { folder, .. }) if recipe.lora_rank.is_none() => Start::Model(folder.clone()),
            Some(Existing { folder, .. }) => Start::Model(run.save_lora_base(&Model::open(folder)?)?),
        })
    }

    /// Of a run that does not resume.
    pub fn first_progress(&self, recipe: &Recipe) -> Progress {
        Progress { loss_scale: recipe.loss_scale.initial(), has_ranges: self.has_ranges, ..Progress::default() }
    }

    /// `None` for a new model.
    pub fn vocabulary(&self) -> Option<&Vocabulary> {
        self.existing.as_ref().map(|existing| &existing.description.vocabulary)
    }

    /// The model's own search, with the changes of `request`.
    pub fn search(&self, request: &SearchRequest) -> Result<TranslatorOptions, Error> {
        if let Some(existing) = &self.existing {
            return Ok(existing.description.search(request)?);
        }
        let options = request.options(self.model, None, None).expect("only an imported model has generation settings");
        check_options(&options)?;
        Ok(options)
    }

    /// What the checkpoints say of the model. If every source has one of `tag_ids`, they join those learnt before.
    pub fn notes(&self, tag_ids: &[u32]) -> ModelNotes {
        let mut notes = self.existing.as_ref().map(|existing| existing.description.notes.clone()).unwrap_or_default();
        let all = BTreeSet::from_iter(notes.source_tag_ids.iter().chain(tag_ids).copied());
        notes.source_tag_ids = if tag_ids.is_empty() { Vec::new() } else { Vec::from_iter(all) };
        notes
    }

    /// The model, with the sizes and special ids of `vocabulary` if it is a new one.
    pub fn model_with(&self, vocabulary: &Vocabulary) -> Result<ModelSpec, Error> {
        if self.existing.is_some() {
            return Ok(self.model);
        }
        let [source_size, vocab_size] = vocabulary.sizes();
        let mut model = ModelSpec { vocab_size, ..self.model };
        model.variant.source_vocab_size = (source_size != vocab_size).then_some(source_size);
        model.variant.conventions.special_tokens = vocabulary.special_tokens();
        model.check().or_else(|problem| refuse!("{problem}; use a smaller vocabulary"))?;
        Ok(model)
    }
}

/// For settings that contradict an existing model.
fn remedy(resumes: bool) -> String {
    if resumes {
        format!("resume with the run's own flags, or choose another {MODEL_DIR}")
    } else {
        format!("{INIT_FROM} supplies sizes, norm and tokenizer, so leave out the flags for them")
    }
}

fn existing_vocabulary(
    corpus: &CorpusConfig,
    stored: &Model,
    model: ModelSpec,
    resumes: bool,
) -> Result<Vocabulary, Error> {
    let name = stored.folder().display();
    let remedy = remedy(resumes);
    let own = match (vocabulary::of_model(stored, model)?, &corpus.vocab_file) {
        (Some(_), _) if corpus.ids && resumes => {
            refuse!("{name} was trained on text with a vocabulary, not with {IDS}; {remedy}")
        }
        _ if corpus.ids => vocabulary::ids_of(model),
        (Some(own), Some(file))
            if !corpus.adapt(own.clone())?.is_made_from(corpus.adapt(vocabulary::from_file(file)?)?) =>
        {
            let own_file = stored.tokenizer_file();
            refuse!("the vocabulary in {} differs from {}; {remedy}", file.display(), own_file.display())
        }
        (Some(own), _) => own,
        (None, None) if corpus.data_dir.is_some() => vocabulary::ids_of(model),
        (None, _) if resumes => refuse!("{name} was trained with {IDS} and has no vocabulary; {remedy}"),
        (None, Some(file)) => vocabulary::fitting(vocabulary::from_file_as_it_is(file)?, file, model)?,
        (None, None) => refuse!("{name} has no tokenizer.json; pass {IDS} or {VOCAB_FILE}"),
    };
    let adapted = corpus.adapt(own.clone())?;
    if resumes && !adapted.same_as(&own) {
        refuse!(
            "{name} was trained with another {SOURCE_LANG}, {TARGET_LANG}, {SOURCE_PREFIX} or {ADD_TOKENS}; {remedy}"
        );
    }
    Ok(adapted)
}

/// The names of a model's quantization ranges.
fn ranges(model: ModelSpec) -> BTreeSet<String> {
    weights::tensors(model).into_iter().filter(|tensor| tensor.role == Role::Range).map(|tensor| tensor.name).collect()
}

fn check_frozen(settings: &TrainSettings, model: ModelSpec) -> Result<(), Error> {
    let prefixes = &settings.freeze;
    let mut tensors = weights::tensors(model);
    tensors.retain(|tensor| match settings.lora_rank {
        Some(_) => tensor.role == Role::Matrix,
        None => !tensor.role.is_statistic(),
    });
    let count_trained =
        |frozen: &[String]| tensors.iter().filter(|tensor| !weights::is_frozen(&tensor.name, frozen)).count();
    for prefix in prefixes {
        if count_trained(std::slice::from_ref(prefix)) == count_trained(&[]) {
            refuse!(
                "{FREEZE} {prefix:?} matches no tensor that is trained; give whole parts of a name, such as `embedding`, \
                 `encoder` or `decoder.layers.0.feed_forward`"
            );
        }
    }
    if count_trained(prefixes) == 0 {
        refuse!("{FREEZE} covers every tensor, which leaves nothing to train");
    }
    Ok(())
}
