//! vLLM's command line. Only the flags that decide the number of cards are read here, since the virtual machine
//! has to have them before vLLM starts.

use vramscope_gpus::VirtualGpu;
use vramscope_launch::{Error, Result};

pub const LENGTH: &str = "--max-model-len";
pub const TENSOR_PARALLEL: &str = "--tensor-parallel-size";
pub const PIPELINE_PARALLEL: &str = "--pipeline-parallel-size";

/// As in vLLM, a later flag overrides an earlier one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct EngineFlags {
    /// What vramscope's own flags stand for.
    derived: Vec<String>,
    given: Vec<String>,
}

impl EngineFlags {
    pub fn new(count: Option<u32>, length: Option<u64>, mut given: Vec<String>) -> Result<Self> {
        given.retain(|word| word != "--");
        let mut flags = Self { derived: Vec::new(), given };
        if flags.size("--data-parallel-size", "-dp")?.is_some_and(|replicas| replicas > 1) {
            return Err(Error::Input(
                "each replica of --data-parallel-size has a cache of its own. Drop it to see what one holds, or \
                 start them all with `vramscope run --gpu NAME --count N --no-weights -- vllm serve ...`"
                    .into(),
            ));
        }
        flags.derived.extend(length.iter().flat_map(|length| [LENGTH.into(), length.to_string()]));
        let stages = flags.size(PIPELINE_PARALLEL, "-pp")?.unwrap_or(1);
        if let Some(count) = count.filter(|count| *count > stages)
            && flags.size(TENSOR_PARALLEL, "-tp")?.is_none()
        {
            if count % stages != 0 {
                return Err(Error::Input(format!(
                    "{count} cards do not divide into {stages} stages. Give --count a multiple of {stages}"
                )));
            }
            flags.derived.extend([TENSOR_PARALLEL.into(), (count / stages).to_string()]);
        }
        flags.cards().map(|_| flags)
    }

    pub fn words(&self) -> Vec<String> {
        [&self.derived[..], &self.given].concat()
    }

    pub fn with(&self, more: &[String]) -> Self {
        Self { derived: self.derived.clone(), given: [&self.given, more].concat() }
    }

    /// What the user appends to the command to add these flags.
    pub fn to_append(&self, more: &[String]) -> Vec<String> {
        self.given.is_empty().then(|| "--".into()).into_iter().chain(more.iter().cloned()).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.value(name, name).is_some()
    }

    pub fn cards(&self) -> Result<u32> {
        let sizes = [self.size(TENSOR_PARALLEL, "-tp")?, self.size(PIPELINE_PARALLEL, "-pp")?];
        let cards = sizes.into_iter().flatten().fold(1, u32::saturating_mul);
        if cards > VirtualGpu::MAX_COUNT {
            return Err(Error::Input(format!(
                "that takes {cards} cards, and a machine has at most {}. Use fewer",
                VirtualGpu::MAX_COUNT
            )));
        }
        Ok(cards)
    }

    /// One rank stands for its tensor-parallel group. In a pipeline vLLM starts them all.
    pub fn processes(&self) -> Result<u32> {
        if self.size(PIPELINE_PARALLEL, "-pp")? > Some(1) { self.cards() } else { Ok(1) }
    }

    fn size(&self, long: &str, short: &str) -> Result<Option<u32>> {
        let parse = |text: String| {
            let size = text.parse().ok().filter(|size| *size > 0);
            size.ok_or_else(|| Error::Input(format!("{long} takes a number of cards, and not {text:?}")))
        };
        self.value(long, short).map(parse).transpose()
    }

    fn value(&self, long: &str, short: &str) -> Option<String> {
        let words = self.words();
        let value_at = |index: usize| {
            let word = &words[index];
            let (name, value) = word.split_once('=').map_or((&word[..], None), |(name, it)| (name, Some(it)));
            let value = value.or(words.get(index + 1).map(String::as_str)).unwrap_or_default();
            [long, short].contains(&&*name.replace('_', "-")).then(|| value.to_owned())
        };
        (0..words.len()).rev().find_map(value_at)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flags(count: Option<u32>, given: &str) -> Result<EngineFlags> {
        EngineFlags::new(count, None, given.split_whitespace().map(Into::into).collect())
    }

    #[test]
    fn the_count_fills_in_what_vllms_flags_leave_open() {
        for (count, given, words, cards) in [
            (None, "", "", 1),
            (Some(1), "", "", 1),
            (Some(4), "", "--tensor-parallel-size 4", 4),
            (Some(4), "-pp 2", "--tensor-parallel-size 2 -pp 2", 4),
            (Some(2), "--pipeline_parallel_size=2", "--pipeline_parallel_size=2", 2),
            (None, "-tp=2 -pp 3", "-tp=2 -pp 3", 6),
            (Some(2), "-tp 2 -- --tensor-parallel-size 8", "-tp 2 --tensor-parallel-size 8", 8),
        ] {
            let flags = flags(count, given).unwrap();
            assert_eq!((flags.words().join(" "), flags.cards().unwrap()), (words.into(), cards), "{given}");
        }
    }

    #[test]
    fn a_layout_that_cannot_be_is_refused() {
        for (count, given) in
            [(Some(3), "-pp 2"), (None, "-tp 0"), (None, "-tp"), (Some(32), ""), (None, "-dp 2")]
        {
            assert!(matches!(flags(count, given), Err(Error::Input(_))), "{count:?} {given}");
        }
    }
}
