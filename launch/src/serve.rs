//! `lockstep serve`

use lockstep_coordinator::inference::InferenceConfig;
use lockstep_protocol::Timeout;
use lockstep_server::{ServerConfig, serve};

use crate::failure::Failure;
use crate::flags::ServeFlags;
use crate::models;

pub fn run(flags: &ServeFlags) -> Result<(), Failure> {
    let models = models::folders_for_job(&flags.model, None)?;
    let inference = flags.workers.inference(models, &flags.languages, &flags.device);
    Ok(serve(&ServerConfig {
        inference: InferenceConfig { timeout: Timeout { seconds: flags.timeout }, ..inference },
        search: flags.decode.apply(flags.search.request()),
        host: flags.host.clone(),
        port: flags.port,
        watches: flags.watch,
        api_key_file: flags.api_key_file.clone(),
    })?)
}
