//! A flame graph, with the peak and the end side by side.

use std::io::{self, Write};

use inferno::flamegraph::color::{BasicPalette, Palette};
use inferno::flamegraph::{self, Direction, Options, TextTruncateDirection};

use super::Profile;

pub fn write(profile: &Profile, out: impl Write) -> io::Result<()> {
    let mut lines = Vec::new();
    for moment in [0, 1] {
        let root = format!("{}. {}", moment + 1, profile.total(moment));
        // inferno draws nothing at all of no lines.
        lines.push(format!("{root} 1"));
        for (stack, held) in profile.stacks.iter().filter(|(_, held)| held[moment].bytes > 0) {
            // A semicolon would part the name of an array's type, and XML has no control characters.
            let names = stack
                .iter()
                .rev()
                .map(|call| call.function.replace(';', "\u{37e}").replace(char::is_control, " "));
            lines.push(format!("{root};{} {}", names.collect::<Vec<_>>().join(";"), held[moment].bytes));
        }
    }
    let mut options = Options::default();
    options.title = "Who held the heap's memory".into();
    options.count_name = "bytes".into();
    options.colors = Palette::Basic(BasicPalette::Mem);
    options.deterministic = true;
    // The deepest stack would otherwise push the others off the screen.
    options.direction = Direction::Inverted;
    options.text_truncate_direction = TextTruncateDirection::Right;
    options.min_width = 0.05;
    flamegraph::from_lines(&mut options, lines.iter().map(String::as_str), out)
}
