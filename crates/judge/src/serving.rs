//! What an inference engine and its ranks recorded.

use vramscope_gpus::VirtualGpu;
use vramscope_protocol::journal::{Engine, EngineRank, Entry};
use vramscope_record::Record;
use vramscope_report::{Bytes, Caveat, CaveatKind, Run, Serving};

#[derive(Default)]
pub struct Engines {
    /// One for each process that had one, in the order in which they were read.
    engines: Vec<Engine>,
    ranks: Vec<EngineRank>,
}

impl Engines {
    pub fn take(&mut self, record: &Record) {
        let (mut engine, mut rank) = (None, None);
        for entry in &record.entries {
            match entry {
                Entry::Engine(latest) => engine = Some(latest),
                Entry::EngineRank(latest) => rank = Some(*latest),
                _ => {}
            }
        }
        self.engines.extend(engine.map(|engine| Engine::clone(engine)));
        self.ranks.extend(rank);
    }

    /// Adds the server to a run that has its devices.
    pub fn describe(&self, run: &mut Run, gpu: VirtualGpu) {
        let Some(first) = self.engines.first() else { return };
        let fullest = self
            .ranks
            .iter()
            .max_by_key(|rank| [rank.weights, rank.activations].into_iter().flatten().sum::<Bytes>());
        let rank = fullest.copied().unwrap_or_default();
        // Replicas are alike, but for a few blocks.
        let cache =
            self.engines.iter().map(|engine| engine.cache).min_by_key(|cache| cache.map(|it| it.blocks));
        let mut settings = first.settings.clone();
        if first.is_standalone {
            // The replicas of a model with no experts share nothing, and each takes itself for the only one.
            settings.data_parallel = settings.data_parallel.max(self.engines.len() as u32);
        }
        let (cache, replicas) = (cache.flatten(), u64::from(settings.data_parallel));
        run.serving = Some(Serving {
            settings,
            standalone: first.is_standalone,
            weights: rank.weights,
            activations: rank.activations,
            cuda_graphs: rank.cuda_graphs,
            kv_cache: cache.zip(rank.block).map(|(cache, block)| Bytes(cache.blocks * block.0)),
            kv_cache_tokens: cache.map(|cache| cache.tokens * replicas),
            users: cache.map(|cache| cache.users * replicas),
            longest_length: self.engines.iter().filter_map(|engine| engine.longest_length).min(),
            ..Serving::default()
        });

        let context = gpu.card.server_context(first.settings.ranks() * first.settings.data_parallel).grown;
        run.devices.iter_mut().for_each(|device| device.context = Some(context));
        if let Some(timing) = &mut run.estimated_timing {
            timing.left_out.push("vLLM's attention, experts and quantized products".into());
        }
        if first.is_standalone {
            // Its start-up is all that the clock has seen.
            run.estimated_timing = None;
            // What a real card takes beyond the estimates comes out of the cache, if it is taken before that is sized.
            let margin = gpu.card.margin();
            let later = Some(margin).filter(|_| !cache.is_some_and(|cache| cache.is_sized_last));
            run.devices.iter_mut().for_each(|device| device.margin = later);
            let size = run.serving.as_ref().and_then(|serving| serving.kv_cache);
            run.caveats
                .extend(size.zip(cache).and_then(|(size, it)| barely_holds_one(size, it.requests, margin)));
        }
    }
}

/// A real card may take a little more than was estimated. The engine would then refuse to start.
fn barely_holds_one(cache: Bytes, requests: f64, margin: Bytes) -> Option<Caveat> {
    let surplus = Bytes((cache.0 as f64 * (1.0 - requests.recip())) as u64);
    let message = format!(
        "The cache holds one request with only {surplus} to spare. What the driver takes is an estimate, and may \
         be {margin} more."
    );
    (surplus < margin).then(|| Caveat::decisive(CaveatKind::Tight, message))
}

#[cfg(test)]
mod tests {
    use vramscope_protocol::journal::EngineCache;
    use vramscope_report::EngineSettings;

    use super::*;

    /// What two engines make between them, if each says that there are `data_parallel`.
    fn two_engines(data_parallel: u32, is_standalone: bool) -> (u32, Option<u64>, Option<u64>) {
        let engine = |blocks: u64| Engine {
            settings: EngineSettings { data_parallel, ..EngineSettings::default() },
            is_standalone,
            cache: Some(EngineCache {
                blocks,
                tokens: 16 * blocks,
                requests: 2.5,
                users: 2,
                is_sized_last: true,
            }),
            longest_length: None,
        };
        let gpu = VirtualGpu::new(vramscope_gpus::find("l4").unwrap(), Bytes::gib(22));
        let mut run = Run::default();
        Engines { engines: vec![engine(101), engine(100)], ranks: Vec::new() }.describe(&mut run, gpu);
        let serving = run.serving.unwrap();
        (serving.settings.data_parallel, serving.kv_cache_tokens, serving.users)
    }

    #[test]
    fn a_servers_replicas_add_up_whether_or_not_they_know_of_each_other() {
        assert_eq!(two_engines(2, true), (2, Some(3200), Some(4)));
        assert_eq!(two_engines(1, true), (2, Some(3200), Some(4)));
        assert_eq!(two_engines(1, false), (1, Some(1600), Some(2)));
    }
}
