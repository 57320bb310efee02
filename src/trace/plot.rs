//! Memory over time, as an SVG picture.

use std::fmt::{self, Display, Formatter};

use super::{Bytes, Plain};

/// Curves keep the highest value in each of this many columns: the file's size against its detail.
const COLUMNS: usize = 640;
/// How many tensors or blocks of the peak are named.
pub(super) const LARGEST: usize = 7;
/// With more steps than this, their marks would hide the curves.
const MAX_STEP_MARKS: usize = 64;

// The chart's frame and the panel beside it, in pixels.
const WIDTH: f64 = 1060.0;
const HEIGHT: f64 = 450.0;
const LEFT: f64 = 84.0;
const RIGHT: f64 = LEFT + COLUMNS as f64;
const TOP: f64 = 80.0;
const BOTTOM: f64 = 394.0;
const PANEL: f64 = RIGHT + 32.0;
const MARGIN: f64 = 24.0;

const INK: &str = "#1f2933";
const FAINT: &str = "#66727f";
const GRID: &str = "#e2e6ea";
/// The live curve's colour, then those of the others. They stay apart for colour-blind readers.
const COLOURS: [&str; 4] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7"];

/// A picture of memory over time, with the peak and its largest parts labelled. It displays as SVG.
///
/// Names from a trace appear as plain text, whatever they hold.
///
/// ```
/// use tensorheap::trace::AllocTrace;
///
/// let trace = AllocTrace::read("event,id,bytes\nalloc,0,4096\nalloc,1,1024\nfree,0,\n".as_bytes())?;
/// let svg = trace.plot("Two blocks").curve("reserved", [(0, 8192)]).to_string();
/// assert!(svg.starts_with("<svg") && svg.contains("5.00 KiB"));
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plot {
    title: String,
    /// What the horizontal axis counts, and how many there are.
    unit: &'static str,
    len: usize,
    /// The live curve comes first.
    curves: Vec<Curve>,
    steps: Vec<usize>,
    peak: Option<Peak>,
}

#[derive(Clone, Debug)]
struct Curve {
    name: String,
    columns: Vec<u64>,
}

#[derive(Clone, Debug)]
pub(super) struct Peak {
    pub at: usize,
    pub bytes: u64,
    pub place: String,
    /// The name, description and size of its largest parts.
    pub largest: Vec<(String, String, u64)>,
}

impl Plot {
    /// A chart with no curve yet, over `len` of a `unit`. `steps` are the places where steps begin.
    pub(super) fn new(
        title: &str,
        unit: &'static str,
        len: usize,
        steps: &[usize],
        peak: Option<Peak>,
    ) -> Self {
        let steps = if steps.len() <= MAX_STEP_MARKS { steps.to_vec() } else { Vec::new() };
        Self { title: title.into(), unit, len, curves: Vec::new(), steps, peak }
    }

    /// Adds a curve. Each point is the index of an event or operator, and the bytes from there on.
    /// Points come in order; those past the end of the trace are left out.
    #[must_use]
    pub fn curve(mut self, name: &str, points: impl IntoIterator<Item = (usize, u64)>) -> Self {
        let count = self.len.min(COLUMNS);
        let column_of = |index: usize| (index as u64 * count as u64 / self.len as u64) as usize;
        let (mut columns, mut level) = (Vec::with_capacity(count), 0);
        for (index, bytes) in points.into_iter().filter(|&(index, _)| index < self.len) {
            let column = column_of(index);
            if columns.len() <= column {
                columns.resize(column, level);
                columns.push(bytes);
            }
            columns[column] = columns[column].max(bytes);
            level = bytes;
        }
        columns.resize(count, level);
        self.curves.push(Curve { name: name.into(), columns });
        self
    }

    fn x(&self, index: f64) -> f64 {
        LEFT + (RIGHT - LEFT) * index / self.len.max(1) as f64
    }

    fn axes(&self, f: &mut Formatter<'_>, scale: Scale) -> fmt::Result {
        for tick in 0..=scale.ticks {
            let bytes = scale.step.saturating_mul(tick);
            let y = scale.y(bytes);
            writeln!(f, r#"<path d="M{LEFT} {y:.1}H{RIGHT}" stroke="{GRID}"/>"#)?;
            let label = Bytes(bytes).to_string().replace(".00 ", " ").replace(".0 ", " ");
            Label::faint(&label).end().draw(f, LEFT - 8.0, y + 4.0)?;
        }
        let rough = (self.len / 7).max(1);
        let decade = 10usize.pow(rough.ilog10());
        let step = [1, 2, 5].map(|digit| digit * decade).into_iter().find(|&step| step >= rough);
        for index in (0..=self.len).step_by(step.unwrap_or(10 * decade)) {
            let x = self.x(index as f64);
            writeln!(f, r#"<path d="M{x:.1} {BOTTOM}v5" stroke="{FAINT}"/>"#)?;
            Label::faint(&index.to_string()).middle().draw(f, x, BOTTOM + 19.0)?;
        }
        for &index in &self.steps {
            let x = self.x(index as f64);
            writeln!(f, r#"<path d="M{x:.1} {TOP}V{BOTTOM}" stroke="{FAINT}" stroke-dasharray="1 4"/>"#)?;
        }
        let marks = if self.steps.is_empty() { "" } else { " (a dotted line starts each step)" };
        Label::faint(&format!("{}{marks}", self.unit)).middle().draw(f, (LEFT + RIGHT) / 2.0, BOTTOM + 40.0)
    }

    fn curves(&self, f: &mut Formatter<'_>, scale: Scale) -> fmt::Result {
        // Backwards, so that where they coincide the live curve is the one seen.
        for (number, curve) in self.curves.iter().enumerate().rev() {
            let colour = COLOURS[number % COLOURS.len()];
            let width = (RIGHT - LEFT) / curve.columns.len().max(1) as f64;
            // Whole pixels make long runs, and so a small file.
            let heights: Vec<_> = curve.columns.iter().map(|&bytes| scale.y(bytes).round()).collect();
            let mut x = LEFT;
            write!(f, r#"<path d="M{LEFT} {BOTTOM}"#)?;
            for run in heights.chunk_by(|a, b| a == b) {
                x += width * run.len() as f64;
                write!(f, "V{}H{}", run[0], x.round())?;
            }
            let (close, fill) =
                if number == 0 { (format!("V{BOTTOM}"), colour) } else { (String::new(), "none") };
            writeln!(
                f,
                r#"{close}" stroke="{colour}" stroke-width="1.4" fill="{fill}" fill-opacity=".15"/>"#
            )?;
        }
        Ok(())
    }

    fn legend(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let mut x = LEFT;
        for (curve, colour) in self.curves.iter().zip(COLOURS.iter().cycle()) {
            let peak = Bytes(curve.peak());
            let label = format!("{:.24}, peak {peak}", Plain(&curve.name));
            writeln!(f, r#"<path d="M{x} {}h18" stroke="{colour}" stroke-width="3"/>"#, TOP - 24.0)?;
            Label::new(&label).draw(f, x + 24.0, TOP - 20.0)?;
            x += 44.0 + 7.0 * label.chars().count() as f64;
        }
        Ok(())
    }

    fn peak(&self, f: &mut Formatter<'_>, scale: Scale, peak: &Peak) -> fmt::Result {
        let (x, y, colour) = (self.x(peak.at as f64 + 0.5), scale.y(peak.bytes), COLOURS[0]);
        writeln!(
            f,
            r#"<path d="M{x:.1} {BOTTOM}V{}H{}" stroke="{INK}" stroke-width=".7" fill="none"/>"#,
            TOP - 5.0,
            PANEL - 8.0
        )?;
        writeln!(
            f,
            r#"<circle cx="{x:.1}" cy="{y:.1}" r="4.5" fill="{colour}" stroke="white" stroke-width="1.5"/>"#
        )?;
        Label::new(&format!("Peak: {} live", Bytes(peak.bytes))).bold(14).draw(f, PANEL, TOP)?;
        Label::faint(&format!("{:.38}", Plain(&peak.place))).draw(f, PANEL, TOP + 18.0)?;

        let (edge, largest) = (WIDTH - MARGIN, peak.largest.first().map_or(1, |part| part.2));
        for (row, (name, description, bytes)) in peak.largest.iter().enumerate() {
            let y = TOP + 50.0 + 44.0 * row as f64;
            let bar = (edge - PANEL) * *bytes as f64 / largest as f64;
            writeln!(f, r#"<path d="M{PANEL} {}h{bar:.1}" stroke="{colour}" stroke-width="3"/>"#, y + 22.0)?;
            Label::new(&format!("{:.26}", Plain(name))).draw(f, PANEL, y)?;
            Label::new(&Bytes(*bytes).to_string()).end().draw(f, edge, y)?;
            let description = format!("{:.46}", Plain(description));
            Label { size: 11, ..Label::faint(&description) }.draw(f, PANEL, y + 14.0)?;
        }
        Ok(())
    }
}

impl Display for Plot {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let scale = Scale::up_to(self.curves.iter().map(Curve::peak).max().unwrap_or(0));
        write!(f, r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" "#)?;
        writeln!(f, r#"viewBox="0 0 {WIDTH} {HEIGHT}" font-family="Helvetica, Arial, sans-serif">"#)?;
        writeln!(f, r#"<rect width="100%" height="100%" fill="white"/>"#)?;
        Label::new(&format!("{:.90}", Plain(&self.title))).bold(17).draw(f, MARGIN, 32.0)?;
        self.axes(f, scale)?;
        self.curves(f, scale)?;
        self.legend(f)?;
        if let Some(peak) = &self.peak {
            self.peak(f, scale, peak)?;
        }
        writeln!(f, "</svg>")
    }
}

impl Curve {
    fn peak(&self) -> u64 {
        self.columns.iter().copied().max().unwrap_or(0)
    }
}

/// The vertical axis: up to seven ticks, a power of two apart.
#[derive(Clone, Copy)]
struct Scale {
    step: u64,
    ticks: u64,
}

impl Scale {
    fn up_to(bytes: u64) -> Self {
        let step = bytes.div_ceil(7).next_power_of_two();
        Self { step, ticks: bytes.div_ceil(step).max(1) }
    }

    fn y(self, bytes: u64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * bytes as f64 / (self.step as f64 * self.ticks as f64)
    }
}

/// The only way that text enters the picture, and so the one place that escapes it.
struct Label<'a> {
    text: &'a str,
    size: u8,
    colour: &'static str,
    style: &'static str,
}

impl<'a> Label<'a> {
    fn new(text: &'a str) -> Self {
        Self { text, size: 12, colour: INK, style: "" }
    }

    fn faint(text: &'a str) -> Self {
        Self { colour: FAINT, ..Self::new(text) }
    }

    fn bold(self, size: u8) -> Self {
        Self { size, style: r#" font-weight="bold""#, ..self }
    }

    fn middle(self) -> Self {
        Self { style: r#" text-anchor="middle""#, ..self }
    }

    fn end(self) -> Self {
        Self { style: r#" text-anchor="end""#, ..self }
    }

    fn draw(&self, f: &mut Formatter<'_>, x: f64, y: f64) -> fmt::Result {
        let Self { size, colour, style, .. } = self;
        let text =
            Plain(self.text).to_string().replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
        writeln!(f, r#"<text x="{x:.1}" y="{y:.1}" font-size="{size}" fill="{colour}"{style}>{text}</text>"#)
    }
}
