//! The files of one checkpoint: reading them verified, and writing them.

use std::path::Path;

use lockstep_spec::{Progress, Recipe, Retention, RunSpec};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::input::Input;
use crate::layout::{MANIFEST, OPTIMIZER, TRAINER, expect_folder};
use crate::manifest::{CheckedFolder, Manifest};
use crate::writer::Writer;
use crate::{Error, Model, Tensors, lora, tensors};

/// A checkpoint whose every file matched its manifest. Like a [`Model`], it keeps them open.
#[derive(Debug)]
pub struct Checkpoint {
    step: u64,
    model: Model,
    optimizer: Input,
    trainer_state: Input,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self, Error> {
        expect_folder(folder)?;
        Self::from_folder(&CheckedFolder::open(folder)?)
    }

    pub(crate) fn from_folder(folder: &CheckedFolder) -> Result<Self, Error> {
        Ok(Self {
            step: folder.step()?,
            model: Model::from_folder(folder)?,
            trainer_state: folder.required(TRAINER)?,
            optimizer: folder.required(OPTIMIZER)?,
        })
    }

    pub fn step(&self) -> u64 {
        self.step
    }

    pub fn model(&self) -> &Model {
        &self.model
    }

    pub fn optimizer_file(&self) -> &Path {
        &self.optimizer.path
    }

    pub fn optimizer(&self) -> Result<Tensors, Error> {
        tensors::read(&self.optimizer)
    }

    pub fn trainer_state<T: DeserializeOwned>(&self) -> Result<T, Error> {
        self.trainer_state.json()
    }
}

/// A checkpoint's `trainer.json`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TrainerState {
    pub progress: Progress,
    pub settings: RunSpec,
    #[serde(default)]
    pub retention: Retention,
}

/// What a checkpoint is made from.
pub struct Contents<'a, C, S, V> {
    /// The config must serialise as a JSON object.
    pub config: &'a C,
    pub weights: &'a Tensors<V>,
    pub tokenizer: Option<&'a str>,
    pub optimizer: &'a Tensors<V>,
    /// JSON has no NaN or infinity, so a float that may be either belongs among the tensors, or here as its bits.
    pub trainer_state: &'a S,
    pub format: Format,
}

/// What a reader must know to use a checkpoint.
#[derive(Clone, Copy)]
pub struct Format {
    pub version: u64,
    /// The weights are only adapters of the run's [base](crate::Run::save_lora_base).
    pub is_lora: bool,
}

impl Format {
    pub const FIRST: Self = Self { version: 1, is_lora: false };

    pub fn of(recipe: &Recipe, retention: Retention) -> Self {
        Self { version: recipe.format_version().max(retention.format_version()), is_lora: recipe.lora_rank.is_some() }
    }
}

impl<C: Serialize, S: Serialize, V: AsRef<[f32]>> Contents<'_, C, S, V> {
    /// Fills the empty `folder`, syncing each file to the disk.
    pub(crate) fn write(&self, folder: &Path, step: u64) -> Result<(), Error> {
        let lora_base_xxh3_128 = self.format.is_lora.then(|| lora::base_checksum(folder)).transpose()?;
        let manifest = Manifest { format_version: self.format.version, lora_base_xxh3_128, ..Manifest::new(step) };
        let mut writer = Writer { folder, manifest };
        writer.model(self.config, self.weights, self.tokenizer)?;
        writer.tensors(OPTIMIZER, self.optimizer)?;
        writer.json(TRAINER, self.trainer_state)?;
        writer.json(MANIFEST, &writer.manifest.clone())
    }
}
