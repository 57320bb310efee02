use std::io::{self, Read};

use tensorheap::trace::{AllocTrace, Bytes, Event};

use crate::{assert_refused, shared};

const CLEAN: &str = "event,id,bytes,stream\nalloc,0,4096,0\nstep,,,\nalloc,1,100,0\nfree,0,,0\n";

fn read(text: &str) -> tensorheap::Result<AllocTrace> {
    AllocTrace::read(text.as_bytes())
}

fn written(trace: &AllocTrace) -> String {
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

#[test]
fn files_as_people_save_them_read_alike() {
    let variants = [
        CLEAN.to_owned(),
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n"),
        format!("\n \n{}", CLEAN.replace('\n', "\n\n,,,\n \r\n")),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(',', " , ").replace('\n', " \n\t"),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        format!("sep=,\r\n{CLEAN}"),
        CLEAN.to_uppercase(),
        format!("Allocations of step 3,,,\n,,,\n# event, as exported\n{CLEAN}"),
        format!("Rows: alloc, free, or step\n# alloc, free, 2 streams, 7\n{CLEAN}"),
        format!("\"Run 7; one event a row\";;;\r\n{}", CLEAN.replace(',', ";").replace("4096", "4,096E+03")),
        CLEAN.replace("4096", "4.096E+03").replace("100", "1.0000e2"),
        "bytes,\"a, b\",id,event\n4096,\"x,y\",0,alloc\n,,,step\n100,5\" disk,1,alloc\n4096,,0,free".into(),
        "\"event\", \"id\",\"bytes\"\r\n\"alloc\", \"0\",\"4096\"\r\nstep\r\nalloc,1,100,\r\nfree,0".into(),
        ",event,id,bytes,stream\n0,alloc,0.0,4096.0,0.0\n1,step,,,\n2,alloc,1.0,100.0,\n3,free,0.0,,".into(),
    ];
    for text in variants {
        assert_eq!(written(&read(&text).unwrap()), CLEAN, "{text:?}");
    }
}

#[test]
fn any_ids_and_streams_become_dense_numbers() {
    let text =
        "event,id,bytes,stream\nalloc,1,8,99\nalloc,0,16,7\nalloc,18446744073709551615,0,99\nfree,0,,7\n";
    let trace = read(text).unwrap();
    assert!(matches!(trace.events()[3], Event::Free { block: 1, bytes: 16, stream: 1, .. }));
    assert_eq!((trace.blocks(), trace.streams(), trace.allocated_bytes()), (3, 2, 24));
    assert_eq!(written(&trace), text);
}

#[test]
fn bad_rows_get_their_line_and_cause() {
    let rows = [
        ("free,0,,0", "freed twice; the first free is on line"),
        ("free,9,,0", "never allocated"),
        ("free,1,99,0", "allocated with 100"),
        ("alloc,1,8,0", "allocated twice"),
        ("alloc,0,8,0", "allocated twice"),
        ("alloc,2,,0", "needs its bytes"),
        ("alloc,,8,0", "id is missing"),
        ("alloc,2,-8,0", "whole number"),
        ("alloc,2,1.5,0", "whole number"),
        ("alloc,2,4.000,0", "whole number"),
        ("alloc,2,1.2E+09,0", "all its digits"),
        ("alloc,2,3.763E+04,0", "all its digits"),
        ("alloc,2,3.76325E+04,0", "whole number"),
        ("alloc,2,18446744073709551616,0", "whole number"),
        ("alloc,2,18446744073709551615,0", "1 PiB"),
        ("alloc,2,4,096,0", "5 cells"),
        ("alloc,2,40", "3 cells"),
        ("realloc\x1b,2,8,0", "\"realloc\\u{1b}\" is not alloc"),
    ];
    for (row, words) in rows {
        assert_refused(read(&format!("{CLEAN}{row}")), 6, words);
        assert_refused(read(&format!("\n{CLEAN}\n\n{row}\n\nstep\n")), 9, words);
        assert_refused(read(&format!("{CLEAN}\n{row}\n").replace('\n', "\r\n")), 7, words);
    }
}

#[test]
fn a_stray_quote_does_not_swallow_rows() {
    assert_refused(read("event,id,bytes,note\nalloc,0,8,\"open\nalloc,1,8,\n"), 2, "quote");
}

#[test]
fn bad_headers_are_refused() {
    assert_refused(read(""), 1, "empty");
    assert_refused(read("alloc,0,8,0\n"), 1, "expected a header");
    assert_refused(read(&format!("alloc,9,8,0\n{CLEAN}")), 1, "expected a header");
    assert_refused(read(&format!("step,,,\n{CLEAN}")), 1, "expected a header");
    assert_refused(read(&format!("{}{CLEAN}", "title\n".repeat(1001))), 1, "expected a header");
    assert_refused(read("\nevent,id,size\n"), 2, "no column \"bytes\"");
    assert_refused(read("event,id,bytes,Bytes\n"), 1, "two columns");
    assert_refused(read(&CLEAN.replace('\n', "\r")), 1, "bare CR");
    assert_refused(AllocTrace::read(&b"\xff\xfee\0v\0"[..]), 1, "UTF-16");
}

#[test]
fn endless_input_is_refused() {
    assert_refused(AllocTrace::read(io::repeat(0)), 1, "longer than the limit");
    assert_refused(AllocTrace::read(CLEAN.as_bytes().chain(io::repeat(b'1'))), 6, "longer than the limit");
}

#[test]
fn sums_cannot_overflow() {
    let rows: String = (0..5000).map(|id| format!("alloc,{id},{}\n", 1u64 << 50)).collect();
    assert_refused(read(&format!("event,id,bytes\n{rows}")), 4098, "4 EiB");
}

#[test]
fn sizes_parse_exactly_or_not_at_all() {
    let sizes = [("0", 0), ("1_000", 1000), ("8GiB", 8 << 30), ("8g", 8 << 30), (" .5 MB", 500_000)];
    for (text, bytes) in sizes {
        assert_eq!(text.parse::<Bytes>().unwrap(), Bytes(bytes));
    }
    for text in ["", "GiB", "-1", "1.5", "1e9", "8 gigs", "1,5GiB", "99999999TiB", "8é", "1.2.3k", "1.+2k"] {
        assert!(text.parse::<Bytes>().is_err(), "{text}");
    }
}

#[test]
#[ignore = "reads ../shared"]
fn recorded_traces_have_their_published_peaks() {
    let peaks = [
        ("alloc/cpu_gpt2_train.csv", 2_599_608_184),
        ("alloc/gpu_llama1b_serve.csv", 6_451_897_544),
        ("gpu/ten_streams.csv", 20_802_383_104),
        ("gpu/octree_infer.csv", 18_497_927_040),
    ];
    for (name, peak) in peaks {
        assert_eq!(AllocTrace::open(shared(name)).unwrap().peak_requested_bytes(), peak);
    }
}
