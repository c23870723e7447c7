//! A card as JSON: what `gpus --measure` writes, and `--gpu FILE` reads.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error};
use serde_json::Value;
use vramscope_report::Bytes;

use crate::{Card, Rates, VirtualGpu};

const MAX_FILE: Bytes = Bytes(64 << 10);
/// NVML's buffer for a name, less the final zero.
const MAX_NAME: usize = 95;
const MAX_MULTIPROCESSORS: u16 = 1024;
const MAX_L2: Bytes = Bytes::gib(1);

/// The version of the file's form. Users store these files, so every earlier one has to stay readable.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Schema(u64);

impl Default for Schema {
    fn default() -> Self {
        Self(1)
    }
}

/// Each message follows the name of the file.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    #[error("cannot be read: {}. Check the path", .0.kind())]
    Io(#[from] io::Error),
    #[error("is no card file: {0}. `vramscope gpus --measure FILE` writes one")]
    Foreign(String),
    #[error("has schema {0}, which is of a newer vramscope. Upgrade this one")]
    Newer(u64),
    #[error("describes no possible card: {0}")]
    Impossible(String),
}

impl Card {
    /// The card's id is the path, since that is what selects it.
    pub fn read(path: &Path) -> Result<Self, FileError> {
        let mut bytes = Vec::new();
        File::open(path)?.take(MAX_FILE.0 + 1).read_to_end(&mut bytes)?;
        if bytes.len() as u64 > MAX_FILE.0 {
            return Err(FileError::Foreign(format!("it is larger than {MAX_FILE}")));
        }
        let card = Self::parse(&encoding_rs::UTF_8.decode(&bytes).0)?;
        Ok(Self { id: path.display().to_string(), ..card })
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a card has only text and numbers")
    }

    /// Keeps the card for the life of the process, as a [`VirtualGpu`] needs.
    pub fn leak(self) -> &'static Self {
        Box::leak(Box::new(self))
    }

    fn parse(text: &str) -> Result<Self, FileError> {
        let foreign = |error: serde_json::Error| FileError::Foreign(error.to_string());
        let fields: Value = serde_json::from_str(text).map_err(foreign)?;
        if let Some(schema) = fields["schema"].as_u64().filter(|schema| *schema > Schema::default().0) {
            return Err(FileError::Newer(schema));
        }
        if fields.get("name").is_none() {
            return Err(FileError::Foreign("it is not an object with a `name`".into()));
        }
        // Only an error from the text itself has a line number.
        let mut card: Self = serde_json::from_str(text).map_err(foreign)?;
        if fields.get("nvlink").is_none() {
            card.nvlink = card.likely_has_nvlink();
        }
        card.flaw().map_or(Ok(card), |flaw| Err(FileError::Impossible(flaw)))
    }

    /// Why the virtual GPU could not be this card.
    fn flaw(&self) -> Option<String> {
        let Self { name, capacity, .. } = self;
        let context = self.context();
        Some(if name.trim().is_empty() || name.len() > MAX_NAME || name.contains(char::is_control) {
            format!("`name` must be one line of 1 to {MAX_NAME} bytes")
        } else if self.capability.0 < 5 {
            "`capability` must be 5.0 or more, the oldest that CUDA 12 runs on".into()
        } else if !(1..=MAX_MULTIPROCESSORS).contains(&self.multiprocessors) {
            format!("`multiprocessors` must be from 1 to {MAX_MULTIPROCESSORS}")
        } else if context < Bytes::mib(1) {
            format!("`context` is only {context}. Give a size with its unit, such as \"500 MiB\"")
        } else if *capacity <= context {
            format!(
                "a `capacity` of {capacity} leaves nothing beside the context of {context}. Give a size with \
                 its unit, such as \"24 GiB\""
            )
        } else if *capacity > VirtualGpu::MAX_CAPACITY {
            format!("`capacity` must be at most {}", VirtualGpu::MAX_CAPACITY)
        } else if self.l2.is_some_and(|l2| !(Bytes(64 << 10)..=MAX_L2).contains(&l2)) {
            format!("`l2` must be from 64 KiB to {MAX_L2}. Give a size with its unit, such as \"6 MiB\"")
        } else if self.memory_clock_mhz == Some(0) || self.memory_bus_bits == Some(0) {
            "`memory_clock_mhz` and `memory_bus_bits` must be above 0, or left out".into()
        } else if self.rates.is_some_and(|rates| !rates.are_possible()) {
            "each of `rates` must be from 0.01 to 1000000".into()
        } else if !are_possible([self.nvlink_gb_per_s, self.host_link_gb_per_s, self.power_limit_watts]) {
            "a link's rate and `power_limit_watts` must be from 0.01 to 1000000, or left out".into()
        } else {
            return None;
        })
    }
}

impl Rates {
    fn are_possible(self) -> bool {
        let all = [self.float32_tflops, self.half_tflops, self.memory_gb_per_s, self.host_gb_per_s];
        are_possible(all.map(Some).into_iter().chain([self.bfloat16_tflops]))
    }
}

fn are_possible(figures: impl IntoIterator<Item = Option<f64>>) -> bool {
    figures.into_iter().flatten().all(|figure| (0.01..=1e6).contains(&figure))
}

/// People write a figure with quotes or without.
fn unquoted(value: Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub fn size<'de, D: Deserializer<'de>>(field: D) -> Result<Bytes, D::Error> {
    optional_size(field)?.ok_or_else(|| D::Error::custom("expected a size, not null"))
}

pub fn optional_size<'de, D: Deserializer<'de>>(field: D) -> Result<Option<Bytes>, D::Error> {
    Option::deserialize(field)?.map(|size| unquoted(size).parse().map_err(D::Error::custom)).transpose()
}

pub fn capability<'de, D: Deserializer<'de>>(field: D) -> Result<(u8, u8), D::Error> {
    let text = unquoted(Value::deserialize(field)?);
    let numbers =
        text.trim().split_once('.').and_then(|(major, minor)| major.parse().ok().zip(minor.parse().ok()));
    numbers
        .filter(|(major, minor)| *major < 100 && *minor < 10)
        .ok_or_else(|| D::Error::custom("expected a compute capability such as \"8.6\""))
}

pub fn write_capability<S: Serializer>((major, minor): &(u8, u8), field: S) -> Result<S::Ok, S::Error> {
    field.collect_str(&format_args!("{major}.{minor}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::CARDS;

    fn with(field: &str, value: Value) -> Result<Card, FileError> {
        let mut card =
            json!({"name": "A30", "capability": "8.0", "multiprocessors": 56, "capacity": "24 GiB"});
        card[field] = value;
        Card::parse(&card.to_string())
    }

    #[test]
    fn every_listed_card_is_complete_and_reads_back_as_a_file() {
        for card in CARDS.iter() {
            assert_eq!(&Card::parse(&card.to_json()).unwrap(), card);
            assert!(card.l2.is_some() && !card.source.is_empty(), "{}", card.id);
        }
    }

    #[test]
    fn figures_may_have_quotes_or_none() {
        assert_eq!(with("capability", json!(12.0)).unwrap().capability, (12, 0));
        assert_eq!(with("capacity", json!(85_097_971_712_u64)).unwrap().capacity, Bytes(85_097_971_712));
        assert_eq!(with("context", json!("300MiB")).unwrap().context(), Bytes::mib(300));
        assert_eq!(with("context", Value::Null).unwrap().context(), Bytes::mib(288));
    }

    #[test]
    fn nvlink_is_guessed_only_if_it_is_left_out() {
        assert!(with("name", json!("NVIDIA H800")).unwrap().nvlink);
        assert!(!with("nvlink", json!(false)).unwrap().nvlink);
    }

    #[test]
    fn a_bad_field_is_named() {
        for (field, value, words) in [
            ("schema", json!(2), "newer vramscope"),
            ("contxt", json!(5), "unknown field `contxt`"),
            ("name", json!("a\0b"), "`name` must be one line"),
            ("name", json!("x".repeat(300)), "1 to 95 bytes"),
            ("capability", json!(86), "such as \"8.6\" at line 1"),
            ("capability", json!("3.7"), "5.0 or more"),
            ("multiprocessors", json!(0), "from 1 to 1024"),
            ("capacity", json!(24_576), "24.0 KiB leaves nothing"),
            ("capacity", json!("lots"), "expected a size"),
            ("capacity", json!("9 TiB"), "at most"),
            ("context", json!(500), "only 500 B"),
            ("l2", json!("2 GiB"), "`l2` must be"),
            ("memory_bus_bits", json!(0), "above 0"),
            ("rates", json!({"half_tflops": 1}), "missing field `float32_tflops`"),
            (
                "rates",
                json!({"float32_tflops": 1, "half_tflops": 0, "memory_gb_per_s": 1, "host_gb_per_s": 1}),
                "each of `rates`",
            ),
        ] {
            let message = with(field, value).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
    }

    #[test]
    fn other_files_are_not_cards() {
        for text in ["", "[]", "7", "name: A30", r#"{"schema": 1, "runs": []}"#] {
            assert!(matches!(Card::parse(text), Err(FileError::Foreign(_))), "{text}");
        }
    }
}
