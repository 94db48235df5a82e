//! lockstep's promises, tested as a user meets them: through the binary, its files and its exit status.

mod support;

#[cfg(target_os = "linux")]
mod auto;
#[cfg(target_os = "linux")]
mod bulk;
#[cfg(target_os = "linux")]
mod cluster;
mod config_file;
mod corpora;
mod decoding;
mod demo;
mod documents;
mod download;
mod ensembles;
#[cfg(target_os = "linux")]
mod evaluation;
mod export;
mod golden;
#[cfg(target_os = "linux")]
mod gpu;
mod hub;
mod input_text;
#[cfg(target_os = "linux")]
mod interference;
mod lora;
mod manual;
mod misreading;
mod model_garden;
#[cfg(target_os = "linux")]
mod mpirun;
mod optimizers;
mod outlook;
#[cfg(target_os = "linux")]
mod outputs;
#[cfg(target_os = "linux")]
mod overhead;
mod precision;
mod prepare;
mod pretrained;
mod profile;
mod recipe;
mod records;
#[cfg(target_os = "linux")]
mod remembering;
mod resume;
mod same_step;
#[cfg(target_os = "linux")]
mod serving;
#[cfg(target_os = "linux")]
mod signals;
mod statistics;
mod stored;
mod tensorboard;
mod tokenizing;
mod usage;
