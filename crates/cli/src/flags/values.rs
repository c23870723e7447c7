//! Parsers for the values of flags.

use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use itertools::Itertools;
use vramscope_plan::{LIMIT, Pixels, Variable};
use vramscope_protocol::job::Choice;

/// One of some names, each of which is followed by its other spellings. The result is the first spelling.
pub fn one_of(names: &'static [&'static [&'static str]]) -> impl TypedValueParser<Value = String> {
    let values = names.iter().map(|spellings| PossibleValue::new(spellings[0]).aliases(&spellings[1..]));
    let first = |given: String| {
        names.iter().find(|each| each.contains(&&*given)).map_or(given, |each| each[0].into())
    };
    PossibleValuesParser::new(values).map(first)
}

/// One of a flag's choices, in any of its spellings.
pub fn choice<T: Choice>() -> impl TypedValueParser<Value = T> {
    let spelled = |choice: &T| PossibleValue::new(choice.name()).aliases(choice.other_spellings());
    let find = move |given: String| T::ALL.iter().copied().find(|each| spelled(each).matches(&given, false));
    PossibleValuesParser::new(T::ALL.iter().map(spelled)).map(move |given| find(given).unwrap_or(T::ALL[0]))
}

/// One of the values of an enum, by its name.
pub fn named<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |given: String| all.into_iter().find(|each| name(*each) == given).unwrap_or(all[0]);
    PossibleValuesParser::new(all.map(name)).map(find)
}

/// A whole number, in which `k` is 1024.
pub fn count(text: &str) -> Result<u64, String> {
    let text = text.trim();
    let (digits, unit) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let number = digits.parse::<u64>().ok().and_then(|number| number.checked_mul(unit));
    let expected = || format!("expected a whole number from 1 to {LIMIT}, such as 512 or 2k");
    number.filter(|number| (1..=LIMIT).contains(number)).ok_or_else(expected)
}

/// An amount of data, in which `K`, `M`, `B` and `T` are powers of a thousand.
pub fn tokens(text: &str) -> Result<u64, &'static str> {
    const UNITS: [(&str, f64); 6] = [("K", 1e3), ("M", 1e6), ("B", 1e9), ("G", 1e9), ("T", 1e12), ("", 1.0)];
    let text = text.trim().replace(['_', ','], "").to_uppercase();
    let number =
        UNITS.iter().find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    let number = number.filter(|number| (1.0..=1e16).contains(number));
    number
        .map(|number| number.round() as u64)
        .ok_or("expected a number of tokens up to 10000T, such as 500M or 1.5B")
}

/// A placeholder and its values.
pub fn variable(text: &str) -> Result<Variable, &'static str> {
    let (name, values) = text.split_once('=').unwrap_or_default();
    let name = name.trim().trim_matches(['{', '}']).to_owned();
    let values =
        values.trim_end_matches(',').split(',').map(|value| value.trim().to_owned()).unique().collect_vec();
    let is_whole = !name.is_empty() && values != [""];
    is_whole.then_some(Variable { name, values }).ok_or("expected a name and its values, such as TP=1,2,4")
}

/// The side of a square, or a width and a height.
pub fn pixels(text: &str) -> Result<Pixels, &'static str> {
    let side = |text| count(text).ok().filter(|side| *side <= 16_384);
    let (width, height) = text.split_once(['x', 'X', '×']).unwrap_or((text, text));
    let both = side(width).zip(side(height));
    both.map(|(width, height)| (width, Some(height).filter(|height| *height != width)))
        .ok_or("expected a side from 1 to 16384, such as 1024, or a width and a height, such as 832x480")
}

pub fn audio_seconds(text: &str) -> Result<f64, &'static str> {
    let length = seconds(text.trim()).map(|length| length.as_secs_f64()).ok();
    length.filter(|length| *length <= 86_400.0).ok_or("expected up to a day of audio, such as 30, 7.5 or 10m")
}

pub fn fraction(text: &str) -> Result<f64, &'static str> {
    let share = text.parse().ok().filter(|share| *share > 0.0 && *share <= 1.0);
    share.ok_or("expected a number above 0 and at most 1, such as 0.9")
}

/// People paste the whole assignment, and write `default` for no settings.
pub fn allocator_settings(text: &str) -> Result<String, &'static str> {
    match text.rsplit_once("_CONF=").map_or(text, |(_, value)| value).trim() {
        "default" | "" => Ok(String::new()),
        settings if settings.contains(':') => Ok(settings.into()),
        _ => Err("expected allocator settings, such as expandable_segments:True"),
    }
}

/// A length of time: a number of seconds, or one with `ms`, `s`, `m`, `h` or `d` after it.
pub fn seconds(text: &str) -> Result<Duration, &'static str> {
    const UNITS: [(&str, f64); 6] =
        [("ms", 0.001), ("s", 1.0), ("m", 60.0), ("h", 3600.0), ("d", 86_400.0), ("", 1.0)];
    let seconds =
        UNITS.iter().find_map(|(unit, scale)| Some(text.strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    let within_a_year = seconds.filter(|seconds| (0.001..=365.0 * 86_400.0).contains(seconds));
    within_a_year.map(Duration::from_secs_f64).ok_or("expected seconds above 0, such as 2, 0.5 or 10m")
}
