//! Translating over HTTP, with LibreTranslate's API.
//!
//! [`connections`] and [`routes`] run on a thread of their own. They turn a [`request`] into token ids, and queue those
//! for the [`batcher`], which gives all that is waiting to the workers at once.
//!
//! These items are internal to lockstep and may change in any release.

mod api_keys;
mod batcher;
mod connections;
mod languages;
mod limits;
mod metrics;
mod refusal;
mod request;
mod routes;
mod service;
mod watch;

use std::net::TcpListener;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};

use lockstep_coordinator::Error;
use lockstep_coordinator::inference::InferenceConfig;
use lockstep_spec::SearchRequest;
use lockstep_spec::setting::{API_KEY_FILE, HOST, PORT};

use api_keys::ApiKeys;
use batcher::Batcher;
use connections::Connections;
use metrics::Metrics;
use service::Service;

pub struct ServerConfig {
    pub inference: InferenceConfig,
    /// A request may ask for a narrower beam, another `alpha` and alternatives.
    pub search: SearchRequest,
    pub host: String,
    /// 0 takes a free one.
    pub port: u16,
    /// Follow each run's best model.
    pub watches: bool,
    pub api_key_file: Option<PathBuf>,
}

/// Returns once a signal has come, and the requests that were under way have their answers.
pub fn serve(config: &ServerConfig) -> Result<(), Error> {
    let ServerConfig { host, port, .. } = config;
    let keys = config.api_key_file.as_deref().map(ApiKeys::read).transpose()?;
    let unusable =
        |error| Error::Refused(format!("cannot listen on {host} port {port}: {error}; change {HOST} or {PORT}"));
    let listener = TcpListener::bind((host.as_str(), *port)).map_err(unusable)?;
    let address = listener.local_addr().map_err(unusable)?;
    if keys.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach {address} may translate; see {API_KEY_FILE}");
    }

    let metrics = Arc::new(Metrics::new());
    let batcher = Batcher::start(config, Arc::clone(&metrics))?;
    let (queue, jobs) = mpsc::channel();
    let service = Service::new(&batcher, &config.inference.languages, keys, queue, Arc::clone(&metrics));
    let failed = |error| Error::Fatal(format!("cannot start the server: {error}"));
    let connections = Connections::new(listener, routes::router(service), metrics).map_err(failed)?;
    std::thread::Builder::new().name("http".into()).spawn(|| connections.run()).map_err(failed)?;
    tracing::info!("listening on http://{address}");
    batcher.run(&jobs);
    Ok(())
}
