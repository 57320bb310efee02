//! A log scanner with many rules: the regex crate parses, compiles and runs each.

use fastrand::Rng;
use harness::{Meter, mix};
use regex::Regex;

const WORDS: [&str; 8] = ["error", "warning", "request", "timeout", "größe", "session", "ошибка", "retry"];

fn word(rng: &mut Rng) -> &'static str {
    WORDS[rng.usize(..WORDS.len())]
}

fn rule(rng: &mut Rng) -> String {
    let field = |rng: &mut Rng| match rng.u8(..7) {
        0 => format!("(?i:{}|{})", word(rng), word(rng)),
        1 => format!(r"(\d{{1,{}}})", rng.u8(2..6)),
        2 => format!(r"(\w+)=(\S{{1,{}}})", rng.u8(2..8)),
        3 => r"([0-9]{1,3}(?:\.[0-9]{1,3}){3})".to_owned(),
        4 => r"(\p{L}+)".to_owned(),
        5 => r"([a-z0-9._]+@[a-z]+\.[a-z]{2,4})".to_owned(),
        _ => format!("{}[a-f0-9]*", word(rng)),
    };
    (0..rng.u8(2..=4)).map(|_| field(rng)).collect::<Vec<_>>().join(r"\s+")
}

fn line(rng: &mut Rng) -> String {
    let (first, key, last) = (word(rng), word(rng), word(rng));
    format!("{first} {} {key}={} 192.0.2.{} {last}@example.org {last}\n", rng.u16(..), rng.u8(..), rng.u8(..))
}

pub fn run(meter: &mut Meter) -> u64 {
    let rng = &mut Rng::with_seed(4);
    let log: String = (0..10).map(|_| line(rng)).collect();
    meter.time(|| {
        let mut checksum = 0;
        for _reload in 0..10 {
            let rules: Vec<Regex> = (0..300).map(|_| Regex::new(&rule(rng)).unwrap()).collect();
            for captures in rules.iter().flat_map(|rule| rule.captures_iter(&log)) {
                checksum = captures.iter().flatten().map(|group| group.end() as u64).fold(checksum, mix);
            }
        }
        checksum
    })
}
