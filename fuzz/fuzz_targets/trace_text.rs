//! What the trace targets share: saving lines as people do, damaging them, and judging the outcome.

use arbitrary::{Arbitrary, Unstructured};
use tensorheap::Error;
use tensorheap::trace::Plot;

#[derive(Arbitrary, Debug)]
pub struct Style {
    byte_order_mark: bool,
    crlf: bool,
    double_spaced: bool,
    upper_case: bool,
    last_line_ends: bool,
    damage: Option<Vec<Splice>>,
}

/// Replaces a few bytes, or the whole text, by any others.
#[derive(Arbitrary, Debug)]
pub struct Splice {
    at: u16,
    removed: u8,
    inserted: Vec<u8>,
}

impl Splice {
    pub fn apply(&self, text: &mut Vec<u8>) {
        let start = usize::from(self.at) % (text.len() + 1);
        let end = text.len().min(start + usize::from(self.removed));
        text.splice(start..end, self.inserted.iter().copied());
    }
}

impl Style {
    pub fn save(&self, lines: impl Iterator<Item = String>) -> Vec<u8> {
        let end = if self.crlf { "\r\n" } else { "\n" }.repeat(self.spacing());
        let mut text = lines.collect::<Vec<_>>().join(&end) + if self.last_line_ends { &end } else { "" };
        if self.upper_case {
            text.make_ascii_uppercase();
        }
        if self.byte_order_mark {
            text.insert(0, '\u{feff}');
        }
        let mut text = text.into_bytes();
        self.damage.iter().flatten().for_each(|splice| splice.apply(&mut text));
        text
    }

    /// Whether the text still means what its lines did.
    pub fn is_faithful(&self) -> bool {
        self.damage.is_none()
    }

    /// The number that the line of this index has in the text.
    pub fn line(&self, index: usize) -> u64 {
        (index * self.spacing() + 1) as u64
    }

    fn spacing(&self) -> usize {
        1 + usize::from(self.double_spaced)
    }
}

/// Items until the input ends. An arbitrary `Vec` stops after each with even odds, and stays short.
pub fn all_that_follow<'a, T: Arbitrary<'a>>(input: &mut Unstructured<'a>) -> arbitrary::Result<Vec<T>> {
    std::iter::from_fn(|| (!input.is_empty()).then(|| input.arbitrary())).collect()
}

/// Every refusal has a line, and a cause that is safe to print.
pub fn line_of<T>(result: tensorheap::Result<T>) -> Result<T, u64> {
    result.map_err(|error| match error {
        Error::Format { line: Some(line), cause, .. } if !cause.contains(char::is_control) => line,
        other => panic!("{other:?}"),
    })
}

/// The picture holds only the elements that we draw, and no control characters.
pub fn check_plot(plot: &Plot) {
    let svg = plot.to_string();
    let ours = ["svg ", "/svg>", "rect ", "path ", "circle ", "text ", "/text>"];
    assert!(svg.split('<').skip(1).all(|tag| ours.iter().any(|name| tag.starts_with(name))), "{svg}");
    assert!(!svg.contains(|c: char| c.is_control() && c != '\n'), "{svg}");
}
