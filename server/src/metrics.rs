use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

pub struct Metrics {
    registry: Registry,
    /// By status.
    pub requests: IntCounterVec,
    pub request_seconds: Histogram,
    pub sentences: IntCounter,
    pub batches: IntCounter,
    pub cut_translations: IntCounter,
    pub queued_sentences: IntGauge,
    pub connections: IntGauge,
    pub refused_connections: IntCounter,
    pub model_loads: IntCounter,
    /// 1 or 0.
    pub is_ready: IntGauge,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new_custom(Some("lockstep".into()), None).expect("the prefix is valid");
        let counter = |name, help| registered(&registry, IntCounter::new(name, help));
        let gauge = |name, help| registered(&registry, IntGauge::new(name, help));
        let requests = Opts::new("requests_total", "Requests to /translate that were answered");
        let seconds = HistogramOpts::new("request_seconds", "The time to answer a request to /translate");
        Self {
            requests: registered(&registry, IntCounterVec::new(requests, &["status"])),
            request_seconds: registered(&registry, Histogram::with_opts(seconds)),
            sentences: counter("sentences_total", "Sentences translated"),
            batches: counter("batches_total", "The times that the workers were given all that was waiting"),
            cut_translations: counter("cut_translations_total", "Texts whose search reached the length limit"),
            queued_sentences: gauge("queued_sentences", "Sentences that are waiting or being translated"),
            connections: gauge("connections", "Open connections"),
            refused_connections: counter("refused_connections_total", "Connections that were over the limit"),
            model_loads: counter("model_loads_total", "The times that weights were loaded"),
            is_ready: gauge("ready", "1 while there are workers with a model"),
            registry,
        }
    }

    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("the metrics are valid")
    }
}

fn registered<T: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<T>) -> T {
    let metric = metric.expect("its name is valid");
    registry.register(Box::new(metric.clone())).expect("its name is its own");
    metric
}
