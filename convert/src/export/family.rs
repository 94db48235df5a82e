//! An imported model, written back as the Hugging Face family that it came from.

use std::path::Path;

use lockstep_checkpoint::huggingface::{Entry, GENERATION_CONFIG, OUTPUT_BIAS, entries, spec_of};
use lockstep_checkpoint::{Tensor, Tensors, Writer, save_folder};
use lockstep_spec::setting::FORMAT;
use lockstep_spec::{Family, Imported, ModelSpec};
use serde_json::{Map, Value};

use super::tokenizer::Files;
use super::{Tokenizer, Weights, refuse_other_options};
use crate::Error;

const FORCED_BOS: &str = "forced_bos_token_id";

/// What older folders have in `config.json`, and newer ones in `generation_config.json`.
const GENERATION_KEYS: [&str; 24] = [
    "bos_token_id",
    "eos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    FORCED_BOS,
    "forced_eos_token_id",
    "num_beams",
    "length_penalty",
    "early_stopping",
    "max_length",
    "max_new_tokens",
    "min_length",
    "min_new_tokens",
    "no_repeat_ngram_size",
    "encoder_no_repeat_ngram_size",
    "repetition_penalty",
    "renormalize_logits",
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "do_sample",
    "temperature",
    "top_k",
    "top_p",
];

/// `bad_import` makes the error for a phrase about the config that the model has kept.
pub fn write(
    folder: &Path,
    weights: &Weights,
    tokenizer: &Tokenizer,
    imported: &Imported,
    bad_import: impl FnOnce(String) -> Error,
) -> Result<(), Error> {
    let spec = weights.spec;
    let config = config(imported, spec, tokenizer.language_id);
    let described = spec_of(imported.family, &config, spec.variant.untied_output).map_err(bad_import)?;
    refuse_other_options(spec, described, "its family in transformers", &format!("{FORMAT} ctranslate2 or int8"))?;
    let state = renamed(imported.family, spec, |name| weights.floats(&[name.into()]));
    Ok(save_folder(folder, |writer| {
        write_weights(writer, &state)?;
        writer.json("config.json", &config)?;
        writer.json(GENERATION_CONFIG, &generation_config(imported, tokenizer.language_id))?;
        // The family's tokenizer class could not read a file that was made up for a model of ids.
        if let Files::Pretrained(_) = tokenizer.files { tokenizer.write(writer) } else { Ok(()) }
    })?)
}

/// Each tensor of `spec` under the family's name, with a tied matrix stored once.
pub fn renamed(family: Family, spec: ModelSpec, tensor: impl Fn(&str) -> Tensor) -> Tensors {
    // Outside T5, transformers 5 ties nothing in a model with an untied output, not even the stacks' embeddings.
    let is_tied = family.is_t5() || !spec.variant.untied_output;
    let mut state = Tensors::new();
    for Entry { ours, theirs } in entries(family, spec) {
        let count = if is_tied || spec.variant.source_vocab_size.is_some() { 1 } else { theirs.len() };
        for name in theirs.into_iter().take(count) {
            let mut tensor = tensor(&ours);
            if name == OUTPUT_BIAS {
                tensor.shape.insert(0, 1);
            }
            state.insert(name, tensor);
        }
    }
    state
}

pub fn write_weights(writer: &mut Writer, state: &Tensors) -> Result<(), lockstep_checkpoint::Error> {
    // transformers before 4.48 cannot load a file that names no format.
    writer.tensors_in_format("model.safetensors", state, Some("pt"))
}

fn config(imported: &Imported, spec: ModelSpec, language_id: Option<u32>) -> Map<String, Value> {
    let mut config = imported.config.clone();
    let [source_size, target_size] = spec.vocab_sizes();
    config.insert("vocab_size".into(), source_size.into());
    if source_size != target_size || config.contains_key("decoder_vocab_size") {
        config.insert("decoder_vocab_size".into(), target_size.into());
    }
    // A student has fewer layers than the model that it came from.
    let depth_keys = if config.contains_key("encoder_layers") {
        ["encoder_layers", "decoder_layers"]
    } else {
        ["num_layers", "num_decoder_layers"]
    };
    let depth = |side: usize| config.get(depth_keys[side]).and_then(Value::as_u64);
    let depths = [spec.encoder_layers as u64, spec.decoder_layers as u64];
    if [depth(0), depth(1).or(depth(0))] != depths.map(Some) {
        config.extend(depth_keys.map(String::from).into_iter().zip(depths.map(Value::from)));
        config.entry("num_hidden_layers").and_modify(|layers| *layers = depths[0].into());
    }
    let float = || Some(Value::from("float32"));
    for (key, value) in [("dtype", float()), ("torch_dtype", float()), (FORCED_BOS, language_id.map(Value::from))] {
        if let Some((place, value)) = config.get_mut(key).filter(|old| !old.is_null()).zip(value) {
            *place = value;
        }
    }
    config
}

fn generation_config(imported: &Imported, language_id: Option<u32>) -> Map<String, Value> {
    let mut settings = imported.generation_settings().clone();
    if imported.generation.is_none() {
        settings.retain(|key, value| GENERATION_KEYS.contains(&key.as_str()) && !value.is_null());
    }
    if let Some(id) = language_id {
        settings.insert(FORCED_BOS.into(), id.into());
        // With this mark, transformers 4 may make the settings anew from `config.json`.
        settings.remove("_from_model_config");
    }
    settings
}
