//! The kernels' source, which is part of the binary, and the check of each launch against what it compiles to.

use std::collections::BTreeMap;

use lockstep_nvidia::{Compiled, ParameterType, Source};

use super::command::{Argument, Launch, Module};
use crate::Error;

macro_rules! embedded {
    ($($file:literal),* $(,)?) => {
        &[$(($file, include_str!(concat!("kernels/", $file)))),*]
    };
}

const HEADERS: &[(&str, &str)] = embedded![
    "attention.cuh",
    "block.cuh",
    "common.cuh",
    "epilogue.cuh",
    "layer_norm.cuh",
    "primitives.cuh",
    "row_attention.cuh",
    "update_state.cuh"
];
const SOURCES: &[(&str, &str)] = embedded![
    "activate.cu",
    "attention.cu",
    "attention_tensor_cores.cu",
    "batch_norm.cu",
    "cached_attention.cu",
    "constrain.cu",
    "digest.cu",
    "embed.cu",
    "ensemble.cu",
    "fused_cross_attention.cu",
    "layer_norm.cu",
    "list_tiles.cu",
    "loss.cu",
    "matmul.cu",
    "muon.cu",
    "pointwise.cu",
    "quantize.cu",
    "reduce.cu",
    "repeat.cu",
    "sample.cu",
    "search.cu",
    "small_matmul.cu",
    "timer.cu",
    "update.cu",
];

/// Compiles each module when it is first needed.
pub struct Compilation {
    capability: u32,
    pub modules: BTreeMap<Module, Compiled>,
}

impl Compilation {
    pub fn new(capability: u32) -> Self {
        Self { capability, modules: BTreeMap::new() }
    }

    /// The launch's module. The driver takes arguments on trust, so this is the only check that they get.
    pub fn checked(&mut self, launch: &Launch) -> Result<&Compiled, Error> {
        if !self.modules.contains_key(&launch.module) {
            self.modules.insert(launch.module.clone(), compile(&launch.module, self.capability)?);
        }
        let compiled = &self.modules[&launch.module];
        let problem = match compiled.signatures.get(launch.kernel) {
            Some(signature) => mismatch(&launch.arguments, signature),
            None => Some(format!("{} does not define it", launch.module.file)),
        };
        match problem {
            Some(problem) => Err(Error::Launch { kernel: launch.kernel, problem }),
            None => Ok(compiled),
        }
    }
}

fn compile(module: &Module, capability: u32) -> Result<Compiled, Error> {
    let &(name, text) = SOURCES.iter().find(|(name, _)| *name == module.file).expect("every source file is listed");
    let defines = module.defines.iter().map(|(name, value)| format!("{name}={value}")).collect();
    Ok(lockstep_nvidia::compile(&Source { name, text, headers: HEADERS, defines }, capability)?)
}

fn mismatch(arguments: &[Argument], signature: &[ParameterType]) -> Option<String> {
    use ParameterType::{Bits32, Bits64, Float32, Float64, Integer32, Integer64};
    if arguments.len() != signature.len() {
        return Some(format!("it takes {} arguments, not {}", signature.len(), arguments.len()));
    }
    let fits = |pair: (&Argument, &ParameterType)| {
        matches!(
            pair,
            (Argument::Pointer(_) | Argument::U64(_), Integer64 | Bits64)
                | (Argument::U32(_), Integer32 | Bits32)
                | (Argument::F32(_), Float32 | Bits32)
                | (Argument::F64(_), Float64 | Bits64)
        )
    };
    let index = arguments.iter().zip(signature).position(|pair| !fits(pair))?;
    Some(format!("its parameter {index} is {:?}, not {:?}", signature[index], arguments[index]))
}

#[cfg(test)]
mod tests {
    use super::super::command::Address;
    use super::*;

    #[test]
    fn a_missing_extra_or_mistyped_argument_is_caught() {
        let signature = [ParameterType::Integer64, ParameterType::Integer32, ParameterType::Float32];
        let pointer = Argument::Pointer(Address::Null);
        let count = Argument::U32(1);
        let rate = Argument::F32(0.5);
        assert_eq!(mismatch(&[pointer, count, rate], &signature), None);
        let faults = [
            (vec![pointer, count], "takes 3 arguments, not 2"),
            (vec![pointer, count, rate, count], "takes 3 arguments, not 4"),
            (vec![pointer, Argument::U64(1), rate], "parameter 1"),
            (vec![pointer, count, Argument::F64(0.5)], "parameter 2"),
            (vec![pointer, rate, count], "parameter 1"),
        ];
        for (arguments, complaint) in faults {
            assert!(mismatch(&arguments, &signature).unwrap().contains(complaint), "{arguments:?}");
        }
    }
}
