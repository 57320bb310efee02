//! Sizes and names, as people read and type them.

use std::fmt::{self, Write};
use std::str::FromStr;

use crate::{Error, size};

const BINARY_UNITS: [&str; 7] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];

/// A number of bytes that prints in binary units, and parses from what people type.
///
/// `KB`, `MB`, `GB` and `TB` are powers of 1,000. `KiB` to `TiB`, and a bare `K` to `T`, are powers of 1,024.
///
/// ```
/// use tensorheap::trace::Bytes;
///
/// assert_eq!("1.5 GiB".parse::<Bytes>()?, Bytes(3 << 29));
/// assert_eq!("80gb".parse::<Bytes>()?, Bytes(80_000_000_000));
/// assert_eq!(Bytes(3 << 29).to_string(), "1.50 GiB");
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog2() as usize / 10;
        let value = self.0 as f64 / (1u64 << (10 * power)) as f64;
        let decimals = match power {
            0 => 0,
            _ if value < 100.0 => 2,
            _ => 1,
        };
        f.pad(&format!("{value:.decimals$} {}", BINARY_UNITS[power]))
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        size::parse(text).map(Self).ok_or_else(|| {
            Error::InvalidArgument(format!("{} is not a size such as 4096, 512MiB or 80GB", Quoted(text)))
        })
    }
}

/// Text from a trace, printed so that it cannot steer a terminal or reorder the text around it.
///
/// Control and direction characters become escapes. A precision shortens the text with an ellipsis.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Plain<'a>(pub &'a str);

impl fmt::Display for Plain<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let room = f.precision().unwrap_or(usize::MAX);
        let mut plain = String::new();
        for c in self.0.chars().take(room.saturating_add(1)) {
            let steers = matches!(
                c,
                '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}'
            );
            if c.is_control() || steers || matches!(c, '\u{fffe}' | '\u{ffff}') {
                write!(plain, "{}", c.escape_default())?;
            } else {
                plain.push(c);
            }
        }
        if plain.chars().count() > room {
            plain = plain.chars().take(room.saturating_sub(1)).chain(['…']).collect();
        }
        f.pad(&plain)
    }
}

/// Text from a trace, quoted and kept short, for an error message.
pub(super) struct Quoted<'a>(pub &'a str);

impl fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{:.120}\"", Plain(self.0))
    }
}
