//! The results as Markdown.

use crate::contender::{BASELINE, LIMIT};
use crate::results::{Afterwards, Figure, PEAK_RESIDENT, Results, SECONDS, geometric_mean, group};
use harness::MIB;

const FAULTS: Figure = |report| Some(report.faults as f64);
const PEAK_LIVE: Figure = |report| Some(report.peak_live_bytes? as f64);
const STEADY: Figure = |report| Some(report.steady_resident_bytes? as f64);
const RESIDENT_PER_LIVE: Figure = |report| Some(PEAK_RESIDENT(report)? / PEAK_LIVE(report)?);

type Row = Vec<String>;

pub fn all(results: &Results, subject: &str) -> String {
    let allocators = results.allocators();
    // The limit's memory says nothing of an allocator.
    let heaps: Vec<&str> = allocators.iter().copied().filter(|&name| name != LIMIT).collect();
    [
        summary(results, subject),
        times(results, &allocators),
        by_workload(results, &heaps, "Page faults", FAULTS, whole),
        by_workload(results, &heaps, "Peak RSS, MiB", PEAK_RESIDENT, mebibytes),
        promise(results, subject),
        settled(results, &heaps),
        start_up(results, &heaps),
        tails(results, &heaps),
    ]
    .concat()
}

fn summary(results: &Results, subject: &str) -> String {
    let to = |workload: &str, other| results.ratio(workload, subject, other, SECONDS);
    let to_best = |workload: &str| to(workload, results.best_peer(workload, subject)?);
    let mut rows = Vec::new();
    for (group, workloads) in results.timed_groups() {
        for &workload in &workloads {
            let median = |figure| results.median(workload, subject, figure);
            let best = results.best_peer(workload, subject);
            let mut spread = best.map_or(Vec::new(), |best| results.ratios(workload, subject, best, SECONDS));
            spread.sort_by(f64::total_cmp);
            let spread = spread.first().zip(spread.last()).map(|(low, high)| format!("{low:.2}-{high:.2}"));
            rows.push(vec![
                workload.to_owned(),
                whole(median(SECONDS).map(|_| results.reports(workload, subject).count() as f64)),
                milliseconds(median(SECONDS)),
                ratio(to(workload, BASELINE)),
                ratio(to_best(workload)),
                spread.unwrap_or_default(),
                best.unwrap_or_default().to_owned(),
                ratio(to(workload, LIMIT)),
                whole(median(FAULTS)),
                mebibytes(median(PEAK_LIVE)),
                mebibytes(median(PEAK_RESIDENT)),
                // Beside less than this, the program's own pages are all that the ratio shows.
                ratio(median(RESIDENT_PER_LIVE).filter(|_| median(PEAK_LIVE) > Some(16.0 * MIB as f64))),
                mebibytes(results.median(workload, BASELINE, PEAK_RESIDENT)),
                mebibytes(results.settled(workload, subject, Afterwards::Idle)),
            ]);
        }
        if workloads.len() > 1 {
            let mut row = vec![String::new(); 14];
            row[0] = mean_label(group);
            row[3] = ratio(geometric_mean(&workloads, |workload| to(workload, BASELINE)));
            row[4] = ratio(geometric_mean(&workloads, to_best));
            row[7] = ratio(geometric_mean(&workloads, |workload| to(workload, LIMIT)));
            rows.push(row);
        }
    }
    let columns = "rounds,ms,/ mimalloc,/ best,range,best peer,/ limit,faults,live MiB,peak MiB,/ live,\
                   mimalloc's peak,idle MiB";
    table(
        &format!("{subject}: medians, and medians of paired ratios"),
        &Vec::from_iter(columns.split(',')),
        rows,
    )
}

fn times(results: &Results, allocators: &[&str]) -> String {
    let to_baseline = |workload: &str, allocator: &str| results.ratio(workload, allocator, BASELINE, SECONDS);
    let mut rows = Vec::new();
    for (group, workloads) in results.timed_groups() {
        rows.extend(workloads.iter().map(|workload| {
            row(workload, allocators, |allocator| {
                let time = milliseconds(results.median(workload, allocator, SECONDS));
                match to_baseline(workload, allocator) {
                    Some(ratio) if allocator != BASELINE => format!("{time} ({ratio:.2})"),
                    _ => time,
                }
            })
        }));
        if workloads.len() > 1 {
            let mean =
                |allocator: &str| geometric_mean(&workloads, |workload| to_baseline(workload, allocator));
            rows.push(row(&mean_label(group), allocators, |allocator| ratio(mean(allocator))));
        }
    }
    table("Time, ms (paired ratio to mimalloc)", allocators, rows)
}

fn by_workload(results: &Results, heaps: &[&str], title: &str, figure: Figure, format: Format) -> String {
    let workloads = results.timed_groups().into_iter().flat_map(|(_, workloads)| workloads);
    let line = |workload| row(workload, heaps, |heap| format(results.median(workload, heap, figure)));
    table(title, heaps, workloads.map(line).collect())
}

/// The memory that tensorheap promises to stay within, beside what it took.
fn promise(results: &Results, subject: &str) -> String {
    let line = |workload: &str| {
        let (figure, factor, base, spare_mib) = match group(workload) {
            "peak" => (PEAK_RESIDENT, 1.1, ("glibc", PEAK_RESIDENT), 64),
            "trim" => (STEADY, 1.1, ("glibc", STEADY), 16),
            "idle" | "service" => (STEADY, 1.1, ("glibc", STEADY), 64),
            "long" => (PEAK_RESIDENT, 1.05, (subject, PEAK_LIVE), 16),
            _ => return None,
        };
        let bound =
            results.median(workload, base.0, base.1).map(|base| factor * base + (spare_mib * MIB) as f64);
        let worst = results.reports(workload, subject).filter_map(figure).reduce(f64::max);
        let [ours, glibc, baseline] =
            [subject, "glibc", BASELINE].map(|heap| results.median(workload, heap, figure));
        Some(
            [workload.to_owned()]
                .into_iter()
                .chain([ours, worst, bound, glibc, baseline].map(mebibytes))
                .collect(),
        )
    };
    let rows = results.workloads().into_iter().filter_map(line).collect();
    table("The promise, MiB", &[subject, "worst run", "promised", "glibc", BASELINE], rows)
}

fn settled(results: &Results, heaps: &[&str]) -> String {
    let mut rows = Vec::new();
    for workload in results.workloads() {
        let label = |when| format!("{workload}, {when}");
        rows.push(row(&label("steady state"), heaps, |heap| {
            mebibytes(results.median(workload, heap, STEADY))
        }));
        for (when, afterwards) in [("2 s idle", Afterwards::Idle), ("2 s busy", Afterwards::Busy)] {
            rows.push(row(&label(when), heaps, |heap| {
                mebibytes(results.settled(workload, heap, afterwards))
            }));
        }
    }
    table("RSS afterwards, MiB", heaps, rows)
}

fn start_up(results: &Results, heaps: &[&str]) -> String {
    let figures: [(&str, Figure, Format); 3] = [
        ("peak RSS MiB", PEAK_RESIDENT, mebibytes),
        ("huge pages MiB", |report| Some(report.huge_bytes as f64), mebibytes),
        ("threads", |report| Some(report.threads as f64), whole),
    ];
    table("Start-up", heaps, by_figure(results, heaps, "startup", &figures))
}

fn tails(results: &Results, heaps: &[&str]) -> String {
    let figures: [(&str, Figure, Format); 3] = [
        ("99th percentile ns", |report| Some(report.tail?.p99_ns as f64), whole),
        ("99.9th percentile ns", |report| Some(report.tail?.p999_ns as f64), whole),
        ("worst µs", |report| Some(report.tail?.worst_ns as f64 / 1e3), whole),
    ];
    table("Time of one call", heaps, by_figure(results, heaps, "tail", &figures))
}

fn by_figure(
    results: &Results,
    heaps: &[&str],
    wanted: &str,
    figures: &[(&str, Figure, Format)],
) -> Vec<Row> {
    let mut rows = Vec::new();
    for workload in results.workloads().into_iter().filter(|workload| group(workload) == wanted) {
        rows.extend(figures.iter().map(|(name, figure, format)| {
            row(&format!("{workload}, {name}"), heaps, |heap| format(results.median(workload, heap, *figure)))
        }));
    }
    rows
}

fn mean_label(group: &str) -> String {
    format!("**{group}, geometric mean**")
}

fn row(label: &str, allocators: &[&str], cell: impl Fn(&str) -> String) -> Row {
    std::iter::once(label.to_owned()).chain(allocators.iter().map(|allocator| cell(allocator))).collect()
}

/// Padded so that it reads well unrendered. Empty rows are left out, and so is an empty table.
fn table(title: &str, columns: &[&str], mut rows: Vec<Row>) -> String {
    rows.retain(|row| row[1..].iter().any(|cell| !cell.is_empty()));
    if rows.is_empty() {
        return String::new();
    }
    rows.insert(0, row("workload", columns, str::to_owned));
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).fold(2, usize::max);
    let widths: Vec<usize> = (0..=columns.len()).map(width).collect();
    let rule = |(column, &width)| if column == 0 { "-".repeat(width) } else { "-".repeat(width - 1) + ":" };
    rows.insert(1, widths.iter().enumerate().map(rule).collect());

    let mut text = format!("### {title}\n\n");
    for row in &rows {
        text += &format!("| {:1$} |", row[0], widths[0]);
        text.extend(row.iter().zip(&widths).skip(1).map(|(cell, width)| format!(" {cell:>width$} |")));
        text += "\n";
    }
    text + "\n"
}

type Format = fn(Option<f64>) -> String;

fn whole(value: Option<f64>) -> String {
    value.map_or(String::new(), |value| format!("{value:.0}"))
}

fn ratio(value: Option<f64>) -> String {
    value.map_or(String::new(), |value| format!("{value:.2}"))
}

fn milliseconds(seconds: Option<f64>) -> String {
    whole(seconds.map(|seconds| seconds * 1e3))
}

fn mebibytes(bytes: Option<f64>) -> String {
    match bytes.map(|bytes| bytes / MIB as f64) {
        Some(few) if few < 100.0 => format!("{few:.1}"),
        many => whole(many),
    }
}
