//! Beam search on one device, with weights that can be replaced.

use lockstep_device::Download;
use lockstep_graph::Plan;
use lockstep_model::Feed;
use lockstep_model::decode::beam::{
    BeamSearch, ENCODE, Hypothesis, NotANumber, ROWS, Reserve, SOURCE_TOKENS, STEP, Searched,
};
use lockstep_model::ensemble::position_feeds;
use lockstep_spec::{Ensemble, SearchProfile, Source, TranslatorOptions};

use super::{Runner, load_plan, one_batch_ahead};
use crate::backend::{Backend, write_feed};
use crate::profile::time_ops;
use crate::{Error, Workload};

pub fn beam_search(options: TranslatorOptions) -> BeamSearch {
    BeamSearch {
        settings: options.decode,
        n_best: options.n_best,
        max_sentences: options.batch_size,
        max_source_length: options.max_length,
    }
}

pub type SearchRunner = Runner<BeamSearch>;

impl SearchRunner {
    pub fn new(models: impl Into<Ensemble>, search: BeamSearch, backend: &Backend) -> Result<Self, Error> {
        let ensemble = models.into();
        let mut device = load_plan(backend, plan(ensemble.clone(), search, backend)?, Workload::Search)?;
        write_feed(&mut *device, &position_feeds(&ensemble, search.positions()))?;
        device.prepare_repeat(STEP, ROWS)?;
        Ok(Self { device, ensemble, task: search })
    }

    /// The device memory that [`Self::new`] would take.
    pub fn arena_bytes(models: impl Into<Ensemble>, search: BeamSearch, backend: &Backend) -> Result<usize, Error> {
        Ok(plan(models.into(), search, backend)?.arena_bytes)
    }

    /// Each source's hypotheses, best first. An empty one has none.
    pub fn translate(&mut self, sources: &[Source]) -> Result<Vec<Searched>, Error> {
        // Sentences of like length finish together, which keeps the matmuls tall.
        let mut order: Vec<usize> = (0..sources.len()).filter(|&index| !sources[index].ids.is_empty()).collect();
        order.sort_by_key(|&index| sources[index].ids.len());
        // No batch spans two groups, so workers that share the groups make the batches that one would.
        let groups = order.chunks(self.task.max_sentences).map(<[usize]>::to_vec).collect();

        let mut results = vec![Ok(Vec::new()); sources.len()];
        let outgrown = self.search(sources, groups, Reserve::Likely, &mut results)?;
        let left = self.search(sources, outgrown, Reserve::Limit, &mut results)?;
        assert!(left.iter().all(Vec::is_empty), "a translation is longer than its limit");
        Ok(results)
    }

    /// Fills in the `results` of the sources in `groups`. Returns those of each that outgrew their share of the KV cache.
    fn search(
        &mut self,
        sources: &[Source],
        groups: Vec<Vec<usize>>,
        reserve: Reserve,
        results: &mut [Searched],
    ) -> Result<Vec<Vec<usize>>, Error> {
        let search = self.task;
        let eos = self.ensemble.first().special_tokens().eos;
        let batches = groups.iter().map(Vec::as_slice).enumerate().flat_map(|(group, mut indices)| {
            std::iter::from_fn(move || {
                let size = search.batch_size(indices.iter().map(|&index| sources[index].ids.len()), reserve);
                Some((group, indices.split_off(..size.max(1))?))
            })
        });
        let mut outgrown = vec![Vec::new(); groups.len()];
        one_batch_ahead(
            batches,
            |(_, batch)| self.start(&Vec::from_iter(batch.iter().map(|&index| &sources[index]))),
            |(group, batch), bytes| {
                for (&index, result) in batch.iter().zip(search.results(batch.len(), eos, bytes)) {
                    match result {
                        Some(result) => results[index] = result.and_then(require_finite),
                        None => outgrown[group].push(index),
                    }
                }
            },
        )?;
        Ok(outgrown)
    }

    /// Times the encoder and one decoding step of the first batch of `sources`. The step is half-way through an average translation, where
    /// the beams are full and the KV cache has its mean length.
    pub fn profile(&mut self, sources: &[Source]) -> Result<SearchProfile, Error> {
        let sources = &sources[..self.task.batch_size(sources.iter().map(|source| source.ids.len()), Reserve::Likely)];
        // A whole search gives the translations' lengths, and keeps the cost of first calls out of the times.
        let results = self.translate(sources)?;
        let best = results.iter().flatten().filter_map(|hypotheses| hypotheses.first());
        let tokens: usize = best.map(|hypothesis| hypothesis.ids.len()).sum();
        let step = (tokens / (2 * sources.len()) + 1).min(self.task.cache_positions(sources.len()));

        let feed = self.write_sources(&Vec::from_iter(sources))?;
        let device = &mut *self.device;
        let encoder = time_ops(device, ENCODE, &feed, 0)?;
        for _ in 1..step {
            device.run(STEP)?;
            let rows = device.read_one::<u32>(ROWS)?;
            device.bound_rows(ROWS, rows as usize);
        }
        // The steps have changed the row count, spans and positions that the costs are counted from.
        let read_back = feed.0.into_iter().map(|(name, _)| device.read(&name).map(|words| (name, words)));
        let state = Feed(read_back.collect::<Result<_, _>>()?);
        let decoder = time_ops(device, STEP, &state, 0)?;
        Ok(SearchProfile {
            sentences: sources.len(),
            source_tokens: sources.iter().map(|source| source.ids.len()).sum(),
            encoder,
            decoder,
            step,
            hypotheses: state.words(ROWS)[0] as usize,
        })
    }

    /// Prepares the device for [`ENCODE`] and the first [`STEP`].
    fn write_sources(&mut self, sources: &[&Source]) -> Result<Feed, Error> {
        let (ids, options): (Vec<_>, Vec<_>) = sources.iter().map(|source| (&source.ids[..], source.options)).unzip();
        let feed = self.task.feed_each(self.ensemble.first(), &ids, &options);
        write_feed(&mut *self.device, &feed)?;
        self.device.bound_rows(SOURCE_TOKENS, ids.iter().map(|ids| ids.len()).sum());
        self.device.bound_rows(ROWS, sources.len());
        Ok(feed)
    }

    fn start(&mut self, sources: &[&Source]) -> Result<Box<dyn Download>, Error> {
        self.write_sources(sources)?;
        let device = &mut *self.device;
        device.run(ENCODE)?;
        device.run(STEP)?;
        device.bound_rows(ROWS, sources.len() * self.task.settings.beam_size);
        device.repeat(STEP, ROWS)?;
        Ok(device.start_download(&self.task.result_bytes(device.plan(), sources.len()))?)
    }
}

fn require_finite(hypotheses: Vec<Hypothesis>) -> Searched {
    if hypotheses.iter().all(|hypothesis| hypothesis.score.is_finite()) { Ok(hypotheses) } else { Err(NotANumber) }
}

fn plan(ensemble: Ensemble, search: BeamSearch, backend: &Backend) -> Result<Plan, Error> {
    let spec = ensemble.first();
    let needed = search.min_vocab_size();
    if spec.vocab_size < needed {
        return Err(Error::BeamTooWide { beam_size: search.settings.beam_size, needed, found: spec.vocab_size });
    }
    Ok(search.plan(ensemble, backend.target())?)
}
