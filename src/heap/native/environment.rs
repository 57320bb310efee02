//! Settings from `TENSORHEAP_*` variables, read without allocating.

use std::ffi::CStr;
use std::time::Duration;

use crate::heap::Settings;
use crate::os::{Os, warn};

const SIZE: &str = "a size such as 512MiB";
const SWITCH: &str = "0 or 1";

pub fn settings(os: &impl Os) -> Settings {
    let default = Settings::DEFAULT;
    let milliseconds = |text: &str| text.parse().ok().map(Duration::from_millis);
    Settings {
        cache_cap_bytes: read(os, c"TENSORHEAP_CACHE_CAP", SIZE, size),
        delay: read(os, c"TENSORHEAP_DELAY_MS", "a whole number of milliseconds", milliseconds)
            .unwrap_or(default.delay),
        huge_pages: read(os, c"TENSORHEAP_HUGE_PAGES", SWITCH, switch).unwrap_or(default.huge_pages),
        background_thread: read(os, c"TENSORHEAP_BACKGROUND_THREAD", SWITCH, switch)
            .unwrap_or(default.background_thread),
        limit_bytes: read(os, c"TENSORHEAP_LIMIT", SIZE, size),
    }
}

/// None if the variable is unset, empty or bad.
fn read<T>(os: &impl Os, name: &CStr, expected: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
    let mut value = None;
    os.variable(name, |text| {
        let text = text.trim_ascii();
        value = str::from_utf8(text).ok().and_then(parse);
        if value.is_none() && !text.is_empty() {
            let shown = text.get(..64).unwrap_or(text);
            warn(&[name.to_bytes(), b"=", shown, b" is not ", expected.as_bytes(), b"; using the default"]);
        }
    });
    value
}

fn switch(text: &str) -> Option<bool> {
    let is_among = |words: [&str; 4]| words.iter().any(|word| word.eq_ignore_ascii_case(text));
    let is_on = is_among(["1", "true", "on", "yes"]);
    (is_on || is_among(["0", "false", "off", "no"])).then_some(is_on)
}

/// `K` and `KiB` are 1,024 bytes, `KB` is 1,000, and so on up to `T`.
fn size(text: &str) -> Option<usize> {
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let scale = match unit.trim_start().as_bytes() {
        [] | [b'b' | b'B'] => 1,
        [prefix, rest @ ..] => {
            let power = b"KMGT".iter().position(|known| known.eq_ignore_ascii_case(prefix))? as u32 + 1;
            match rest {
                [] | [b'i' | b'I'] | [b'i' | b'I', b'b' | b'B'] => 1024u64.pow(power),
                [b'b' | b'B'] => 1000u64.pow(power),
                _ => return None,
            }
        }
    };
    let bytes = number.parse::<f64>().ok()? * scale as f64;
    (bytes < usize::MAX as f64 && (scale > 1 || !number.contains('.'))).then_some(bytes as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_as_people_write_them() {
        let good = [
            ("0", 0),
            ("4096", 4096),
            ("2k", 2048),
            ("1.5 GiB", 3 << 29),
            ("8Mi", 8 << 20),
            ("3MB", 3_000_000),
        ];
        for (text, bytes) in good {
            assert_eq!(size(text), Some(bytes), "{text}");
        }
        for text in ["", "-1", "lots", "1.5", "1e9", "1GiBs", "1.2.3G", "99999999999T", "1é"] {
            assert_eq!(size(text), None, "{text}");
        }
    }

    #[test]
    fn switches_take_the_usual_words() {
        assert_eq!(["ON", "0", "False", "2"].map(switch), [Some(true), Some(false), Some(false), None]);
    }
}
