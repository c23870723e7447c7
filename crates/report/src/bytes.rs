//! Sizes of memory.

use std::{fmt, iter::Sum, ops, str::FromStr};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A size: a whole number of bytes in JSON, and a figure with its unit on screen.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Bytes(pub u64);

impl Bytes {
    pub const ZERO: Self = Self(0);

    pub const fn mib(count: u64) -> Self {
        Self(count << 20)
    }

    pub const fn gib(count: u64) -> Self {
        Self(count << 30)
    }

    pub fn saturating_sub(self, other: Self) -> Self {
        Self(self.0.saturating_sub(other.0))
    }

    /// This size as a fraction of `whole`; 0 if `whole` is empty.
    pub fn share_of(self, whole: Self) -> f64 {
        if whole == Self::ZERO { 0.0 } else { self.0 as f64 / whole.0 as f64 }
    }
}

impl ops::Add for Bytes {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self(self.0.saturating_add(other.0))
    }
}

impl ops::AddAssign for Bytes {
    fn add_assign(&mut self, other: Self) {
        *self = *self + other;
    }
}

impl Sum for Bytes {
    fn sum<I: Iterator<Item = Self>>(sizes: I) -> Self {
        sizes.fold(Self::ZERO, ops::Add::add)
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let in_unit = |shift: u32| self.0 as f64 / (1u64 << shift) as f64;
        f.pad(&match self.0 {
            0..0x400 => format!("{} B", self.0),
            0x400..0x10_0000 => format!("{:.1} KiB", in_unit(10)),
            0x10_0000..0x4000_0000 => format!("{:.1} MiB", in_unit(20)),
            _ => format!("{:.2} GiB", in_unit(30)),
        })
    }
}

#[derive(Debug, thiserror::Error)]
#[error("expected a size such as 20GiB, 512MiB or 24GB")]
pub struct ParseBytesError;

impl FromStr for Bytes {
    type Err = ParseBytesError;

    /// `GB` is decimal. `GiB`, `Gi` and `G` are binary. A bare number is bytes.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
        let number: f64 = number.trim().parse().map_err(|_| ParseBytesError)?;
        let (power, rest) = match unit.chars().next().and_then(|prefix| "kmgt".find(prefix)) {
            Some(index) => (index as i32 + 1, &unit[1..]),
            None => (0, unit),
        };
        let base: f64 = match rest {
            "b" => 1000.0,
            "" | "i" | "ib" => 1024.0,
            _ => return Err(ParseBytesError),
        };
        let bytes = (number * base.powi(power)).round();
        (0.0..u64::MAX as f64).contains(&bytes).then_some(Self(bytes as u64)).ok_or(ParseBytesError)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_as_people_write_them() {
        for (text, bytes) in [
            ("20GiB", 20 << 30),
            ("20 gib", 20 << 30),
            ("20G", 20 << 30),
            ("1.5MiB", 3 << 19),
            ("24GB", 24_000_000_000),
            ("4096", 4096),
        ] {
            assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes), "{text}");
        }
    }

    #[test]
    fn nonsense_is_not_a_size() {
        for text in ["", "GiB", "-1GiB", "20 gigs", "nan", "1e99", "99999999999TiB", "2é"] {
            assert!(text.parse::<Bytes>().is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_show_their_unit() {
        let shown = [512, 1536, 269_054_464, 16_060_523_008].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["512 B", "1.5 KiB", "256.6 MiB", "14.96 GiB"]);
    }
}
