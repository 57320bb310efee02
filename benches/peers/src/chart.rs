//! Time against memory as SVG: a panel for each group, a mark for each allocator.

use crate::contender::{BASELINE, LIMIT, rank};
use crate::results::{Figure, PEAK_RESIDENT, Results, SECONDS, geometric_mean};
use anyhow::{Result, ensure};
use std::fmt::Write;

const COLUMNS: usize = 4;
/// A panel with its labels, and the plot inside it.
const CELL: (f64, f64) = (250.0, 250.0);
const PLOT: (f64, f64) = (190.0, 185.0);
const PLOT_OFFSET: (f64, f64) = (48.0, 26.0);
const HEADING_HEIGHT: f64 = 52.0;

const CIRCLE: &str = "M-5 0a5 5 0 1 0 10 0a5 5 0 1 0-10 0";
const SQUARE: &str = "M-4.5-4.5h9v9h-9z";
const STAR: &str = "M0-9L2.6-3.2 8.6-2.8 4 1.4 5.3 7.3 0 4.2-5.3 7.3-4 1.4-8.6-2.8-2.6-3.2z";

/// Shape, colour and whether it is filled, in the order of [`rank`]. A tuned rival is its peer's mark, hollow.
const MARKS: [(&str, &str, bool); 9] = [
    (STAR, "#d55e00", true),
    (SQUARE, "#555555", true),
    (CIRCLE, "#0072b2", true),
    ("M0-6L5.5 4.5h-11z", "#009e73", true),
    ("M0-6L6 0 0 6-6 0z", "#cc79a7", true),
    ("M0 6L5.5-4.5h-11z", "#e69f00", true),
    ("M-1.5-5.5h3v4h4v3h-4v4h-3v-4h-4v-3h4z", "#56b4e9", true),
    (CIRCLE, "#0072b2", false),
    (SQUARE, "#555555", false),
];
const OTHER_COLOURS: [&str; 4] = ["#d55e00", "#0072b2", "#009e73", "#555555"];

/// A logarithmic axis that has room for its values, and for 1.
struct Axis {
    low: f64,
    high: f64,
}

impl Axis {
    fn around(values: impl Iterator<Item = f64>) -> Self {
        let (low, high) =
            values.map(f64::ln).fold((0f64, 0f64), |(low, high), at| (low.min(at), high.max(at)));
        let margin = ((high - low) * 0.1).max(0.06);
        Self { low: low - margin, high: high + margin }
    }

    fn fraction(&self, value: f64) -> f64 {
        (value.ln() - self.low) / (self.high - self.low)
    }

    /// The finest round values that do not crowd.
    fn ticks(&self) -> Vec<f64> {
        let steps: &[f64] = match self.high - self.low {
            ..0.3 => &[0.75, 0.8, 0.85, 0.9, 0.95, 1.0, 1.05, 1.1, 1.15, 1.2, 1.25, 1.3],
            ..0.7 => &[0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.2, 1.4, 1.6, 1.8],
            ..2.2 => &[0.15, 0.2, 0.3, 0.5, 0.7, 1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
            ..5.0 => &[0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0],
            _ => &[0.001, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0],
        };
        steps.iter().copied().filter(|&step| (0.0..=1.0).contains(&self.fraction(step))).collect()
    }
}

pub fn svg(results: &Results) -> Result<String> {
    let heaps: Vec<&str> = results.allocators().into_iter().filter(|&name| name != LIMIT).collect();
    ensure!(heaps.contains(&BASELINE), "the chart is drawn relative to {BASELINE}, which has no results");
    let groups = results.timed_groups();
    // The legend takes the cell after the last panel.
    let cells = groups.len() + 1;
    let (width, height) = (CELL.0 * COLUMNS as f64, HEADING_HEIGHT + CELL.1 * cells.div_ceil(COLUMNS) as f64);

    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" height="{height}" font-family="sans-serif" font-size="11" fill="#222">
<rect width="100%" height="100%" fill="white"/>
<text x="14" y="24" font-size="16" font-weight="bold">Time against peak memory: lower left is better</text>
<text x="14" y="42" font-size="12">Ratios to {BASELINE}, geometric mean of each group, on logarithmic axes</text>
"##
    );
    for cell in 0..cells {
        let x = CELL.0 * (cell % COLUMNS) as f64 + PLOT_OFFSET.0;
        let y = CELL.1 * (cell / COLUMNS) as f64 + PLOT_OFFSET.1 + HEADING_HEIGHT;
        writeln!(svg, r#"<g transform="translate({x} {y})">"#)?;
        match groups.get(cell) {
            Some((group, workloads)) => panel(&mut svg, results, &heaps, group, workloads)?,
            None => legend(&mut svg, &heaps)?,
        }
        svg += "</g>\n";
    }
    Ok(svg + "</svg>\n")
}

fn panel(svg: &mut String, results: &Results, heaps: &[&str], group: &str, workloads: &[&str]) -> Result<()> {
    let mean = |heap: &str, figure: Figure| {
        geometric_mean(workloads, |workload| results.ratio(workload, heap, BASELINE, figure))
    };
    let point = |&heap| Some((heap, mean(heap, PEAK_RESIDENT)?, mean(heap, SECONDS)?));
    let points: Vec<(&str, f64, f64)> = heaps.iter().filter_map(point).collect();
    let limit = mean(LIMIT, SECONDS);
    let memory = Axis::around(points.iter().map(|point| point.1));
    let time = Axis::around(points.iter().map(|point| point.2).chain(limit));
    let (width, height) = PLOT;
    let (x, y) = (|value| memory.fraction(value) * width, |value| (1.0 - time.fraction(value)) * height);
    let grid = |tick| if tick == 1.0 { "#aaa" } else { "#e8e8e8" };

    writeln!(svg, r#"<text y="-7" font-size="13" font-weight="bold">{}</text>"#, escape(group))?;
    for tick in memory.ticks() {
        writeln!(svg, r#"<path d="M{:.1} 0v{height}" stroke="{}"/>"#, x(tick), grid(tick))?;
        writeln!(
            svg,
            r#"<text x="{:.1}" y="{}" text-anchor="middle">{tick}</text>"#,
            x(tick),
            height + 14.0
        )?;
    }
    for tick in time.ticks() {
        writeln!(svg, r#"<path d="M0 {:.1}h{width}" stroke="{}"/>"#, y(tick), grid(tick))?;
        writeln!(svg, r#"<text x="-4" y="{:.1}" text-anchor="end">{tick}</text>"#, y(tick) + 4.0)?;
    }
    writeln!(svg, r##"<rect width="{width}" height="{height}" fill="none" stroke="#888"/>"##)?;
    writeln!(svg, r#"<text x="{}" y="{}" text-anchor="middle">peak RSS</text>"#, width / 2.0, height + 28.0)?;
    writeln!(
        svg,
        r#"<text transform="rotate(-90)" x="{}" y="-33" text-anchor="middle">time</text>"#,
        -height / 2.0
    )?;
    if let Some(limit) = limit {
        dashes(svg, 0.0, y(limit), width)?;
    }
    // Backwards, so that the first allocator is on top.
    points.iter().rev().try_for_each(|&(heap, memory, time)| mark(svg, heaps, heap, x(memory), y(time)))
}

fn legend(svg: &mut String, heaps: &[&str]) -> Result<()> {
    let y = |line: usize| 4.0 + 17.0 * line as f64;
    for (line, heap) in heaps.iter().chain(&["limit: no allocator"]).enumerate() {
        writeln!(svg, r#"<text x="22" y="{}" font-size="12">{}</text>"#, y(line) + 4.0, escape(heap))?;
    }
    heaps.iter().enumerate().try_for_each(|(line, heap)| mark(svg, heaps, heap, 6.0, y(line)))?;
    dashes(svg, -3.0, y(heaps.len()), 18.0)
}

fn mark(svg: &mut String, heaps: &[&str], heap: &str, x: f64, y: f64) -> Result<()> {
    let others_before =
        heaps.iter().take_while(|&&other| other != heap).filter(|other| rank(other).is_none());
    let other = (STAR, OTHER_COLOURS[others_before.count() % OTHER_COLOURS.len()], false);
    let (shape, colour, is_filled) = rank(heap).map_or(other, |rank| MARKS[rank]);
    let (fill, stroke, line) = if is_filled { (colour, "white", 0.7) } else { ("none", colour, 1.5) };
    let paint = format!(r#"fill="{fill}" stroke="{stroke}" stroke-width="{line}""#);
    Ok(writeln!(svg, r#"<path transform="translate({x:.1} {y:.1})" d="{shape}" {paint}/>"#)?)
}

fn dashes(svg: &mut String, x: f64, y: f64, length: f64) -> Result<()> {
    Ok(writeln!(svg, r##"<path d="M{x} {y:.1}h{length}" stroke="#222" stroke-dasharray="4 3"/>"##)?)
}

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}
