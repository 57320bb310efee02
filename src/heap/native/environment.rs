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

/// Overrules what the heap would find out for itself.
pub fn step_aside(os: &impl Os) -> Option<bool> {
    read(os, c"TENSORHEAP_STEP_ASIDE", SWITCH, switch)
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

fn size(text: &str) -> Option<usize> {
    crate::size::parse(text)?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn switches_take_the_usual_words() {
        assert_eq!(["ON", "0", "False", "2"].map(switch), [Some(true), Some(false), Some(false), None]);
    }
}
