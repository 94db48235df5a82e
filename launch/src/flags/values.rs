//! Parsers that refuse a value by saying what would do.

use std::ffi::OsStr;
use std::fmt::Display;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use lockstep_spec::layers::LossScaleChoice;
use strum::VariantNames;

/// Token counts are held in fp32, which is exact up to here.
pub const MAX_BATCH_TOKENS: usize = 1 << 24;

pub fn count<T>(least: T, most: T) -> impl Fn(&str) -> Result<T, String> + Clone
where
    T: FromStr + PartialOrd + Display + Copy,
{
    move |text| {
        let number = text.parse().ok().filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| format!("expected a whole number from {least} to {most}"))
    }
}

/// A variant of an enum, by its own name. So a new variant is offered at once, and is never taken for another.
pub fn choice<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse::<T>())
}

/// `parser`, for a value that is held in fp32.
pub fn fp32(parser: fn(&str) -> Result<f64, String>) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| parser(text).map(|number| number as f32)
}

/// `accepts` sees the value as fp32, which is how devices hold it.
fn real(text: &str, accepts: impl Fn(f32) -> bool, expected: &str) -> Result<f64, String> {
    let number = text.parse::<f64>().ok().filter(|&number| (number as f32).is_finite() && accepts(number as f32));
    number.ok_or_else(|| format!("expected {expected}"))
}

pub fn fraction(text: &str) -> Result<f64, String> {
    real(text, |x| (0.0..1.0).contains(&x), "a number from 0 up to, but not including, 1")
}

pub fn positive(text: &str) -> Result<f64, String> {
    real(text, |x| x >= f32::MIN_POSITIVE, "a number above 0, from 1.2e-38 to 3.4e38")
}

pub fn not_negative(text: &str) -> Result<f64, String> {
    real(text, |x| x >= 0.0, "a number from 0 to 3.4e38")
}

pub fn alpha(text: &str) -> Result<f64, String> {
    real(text, |x| (0.0..=10.0).contains(&x), "a number from 0 to 10")
}

pub fn probability(text: &str) -> Result<f64, String> {
    real(text, |x| (f32::MIN_POSITIVE..=1.0).contains(&x), "a number above 0, and at most 1")
}

pub fn temperature(text: &str) -> Result<f64, String> {
    real(text, |x| (1e-9..=1000.0).contains(&x), "a number from 1e-9 to 1000; for 0, pass --greedy instead of --sample")
}

pub fn scale(text: &str) -> Result<f64, String> {
    real(text, |x| x >= 1.0, "a number from 1 to 3.4e38")
}

pub fn loss_scale(text: &str) -> Result<LossScaleChoice, String> {
    match text {
        "dynamic" => Ok(LossScaleChoice::Dynamic),
        _ => scale(text).map(|scale| LossScaleChoice::Fixed(scale as f32)).map_err(|error| error + ", or `dynamic`"),
    }
}

/// A test set's name becomes part of a file's name.
pub fn set_name(text: &str) -> Result<String, String> {
    let is_plain =
        text.starts_with(char::is_alphanumeric) && text.chars().all(|c| c.is_alphanumeric() || "_-.".contains(c));
    if is_plain && text.len() <= 100 {
        Ok(text.into())
    } else {
        Err("expected up to 100 letters, digits and `_-.`".into())
    }
}

/// `NAME=FILE`, cut at the first `=`, which no test set's name holds.
pub fn named_file() -> impl TypedValueParser<Value = (String, PathBuf)> {
    OsStringValueParser::new().try_map(|text| match Vec::from_iter(text.as_bytes().splitn(2, |&byte| byte == b'='))[..]
    {
        [name, file @ [_, ..]] => Ok((String::from_utf8_lossy(name).into(), OsStr::from_bytes(file).into())),
        _ => Err("expected a test set's name, `=` and a file, such as news=news.b.de"),
    })
}

/// Seconds, numbers with units as in `1h30m`, or Slurm's `[days-]hours:minutes:seconds`.
pub fn time(text: &str) -> Result<Duration, String> {
    const LONGEST: f64 = 1e9;
    let number = |digits: &str| digits.parse::<f64>().ok().filter(|_| digits.starts_with(|c: char| c.is_ascii_digit()));
    let with_unit = |part: &str| {
        let units = [('d', 86400.0), ('h', 3600.0), ('m', 60.0), ('s', 1.0)];
        units.into_iter().find_map(|(unit, seconds)| Some(number(part.strip_suffix(unit)?)? * seconds))
    };
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let seconds = match clock.split(':').collect::<Vec<_>>()[..] {
        [hours, minutes, seconds] => {
            let parts = [(days, 86400.0), (hours, 3600.0), (minutes, 60.0), (seconds, 1.0)];
            parts.into_iter().map(|(digits, unit)| Some(number(digits)? * unit)).sum()
        }
        _ => number(text).or_else(|| text.split_inclusive(char::is_alphabetic).map(with_unit).sum()),
    };
    let time = seconds.filter(|&seconds| seconds > 0.0 && seconds <= LONGEST).map(Duration::from_secs_f64);
    time.ok_or_else(|| "expected a time above 0, such as 90 (seconds), 45m, 1h30m, 2d or 3:50:00".into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn times_are_read_as_people_and_slurm_write_them() {
        let seconds = |text| super::time(text).ok().map(|time| time.as_secs_f64());
        for (text, expected) in [("0.5", 0.5), ("1h30m", 5400.0), ("1.5d", 129_600.0), ("1-02:03:04", 93784.0)] {
            assert_eq!(seconds(text), Some(expected), "{text}");
        }
        // `3:50` is minutes and seconds to Slurm, and hours and minutes to most people.
        for text in ["", "0", "-1", "h", "1h30", "3:50", "inf", "1e30", "5x", "1h-5m"] {
            assert_eq!(seconds(text), None, "{text}");
        }
    }
}
