use std::io;

use tensorheap::trace::OpTrace;

use crate::assert_refused;

const CLEAN: &str = r#"{"op":"argument","outputs":[{"name":"x","shape":[8,128],"dtype":"f32"}]}
{"op":"relu","inputs":["x"],"outputs":[{"name":"y","shape":[8,128],"dtype":"bf16","device":"cuda:0"}],"cost_ns":900}
{"op":"fill","inputs":["y"],"outputs":[{"name":"v","shape":[1024],"dtype":"bf16","alias_of":"y","mutates":true}]}
{"op":"del","inputs":["y","v"]}
{"op":"clear","inputs":["x"]}
"#;

fn read(text: &str) -> tensorheap::Result<OpTrace> {
    OpTrace::read(text.as_bytes())
}

pub fn written(trace: &OpTrace) -> String {
    let mut text = Vec::new();
    trace.write(&mut text).unwrap();
    String::from_utf8(text).unwrap()
}

#[test]
fn files_as_people_save_them_read_alike() {
    let mut shouted = CLEAN.to_owned();
    for word in
        ["\"op", "argument", "puts", "name", "shape", "dtype", "f32", "alias_of", "del", "clear", "cuda"]
    {
        shouted = shouted.replace(word, &word.to_uppercase());
    }
    let variants = [
        CLEAN.to_owned(),
        shouted,
        format!("\u{feff}{CLEAN}"),
        CLEAN.replace('\n', "\r\n\r\n \t\n"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(',', " , ").replace("\":", "\" : ").replace("\"del\"", "\" del \""),
        CLEAN.replace('{', r#"{"note":{"op":[1,null]},"#),
        CLEAN.replace(r#""op":"del","inputs":["y","v"]"#, r#""inputs":["y","v"],"outputs":[],"op":"del""#),
        CLEAN.replace(r#""op":"del""#, r#""op":"del","outputs":null,"cost_ns":null,"input":7"#),
        CLEAN.replace("f32", "float32").replace("bf16", "torch.bfloat16").replace("cuda:0", "cuda"),
        CLEAN.replace(r#""f32""#, r#""f32","alias_of":null,"device":"cpu","mutates":false"#),
        CLEAN.replace("900", "899.7").replace("128", "128.0").replace("[\"x\"]", "[\"\\u0078\"]"),
    ];
    for text in variants {
        assert_eq!(written(&read(&text).unwrap()), CLEAN, "{text}");
    }
}

#[test]
fn bad_lines_get_their_number_and_cause() {
    let lines = [
        (r#"{"op":"relu","inputs":["z"]}"#, "\"z\" is not defined"),
        (r#"{"op":"relu","inputs":["y"]}"#, "used after it was deleted"),
        (r#"{"op":"del","inputs":["v"]}"#, "deleted twice"),
        (r#"{"op":"del","inputs":["x","x"]}"#, "deleted twice"),
        (r#"{"op":"del","input":["x"]}"#, "needs \"inputs\""),
        (r#"{"op":"relu","input":["x"]}"#, "nearly \"inputs\""),
        (r#"{"op":"ones","output":{"name":"z"}}"#, "nearly \"outputs\""),
        ("{\"op\":\"a\"}\r{\"op\":\"b\"}", "bare CR"),
        (r#"{"op":"clear","inputs":["x"]}"#, "cleared twice"),
        (r#"{"op":"clear","inputs":["y"]}"#, "not an argument"),
        (r#"{"op":"a","OP":"b"}"#, "duplicate field"),
        (r#"{"op":"a","cost_ns":-1}"#, "nanoseconds"),
        (r#"{"op":"a","inputs":"x"}"#, "expected an array"),
        (r#"{"inputs":["x"]}"#, "\"op\" is missing"),
        (r#"{"op":"a"}{"op":"b"}"#, "trailing characters"),
        (r#"{"op":"relu","inp"#, "at column 17"),
        (r#"["relu"]"#, "one JSON object a line"),
    ];
    for (line, words) in lines {
        assert_refused(read(&format!("{CLEAN}\n{line}\n")), 7, words);
    }
}

#[test]
fn bad_outputs_get_their_line_and_cause() {
    let too_many = format!(r#""name":"z","shape":{:?},"dtype":"f32""#, [1; 65]);
    let outputs = [
        (r#""name":"y","shape":[1],"dtype":"f32""#, "first definition is on line 2"),
        (r#""name":"z","shape":[4294967296,4294967296],"dtype":"f32""#, "overflows"),
        (r#""name":"z","shape":[4294967296,4194304],"dtype":"f32""#, "1 PiB"),
        (r#""name":"z","shape":[-1],"dtype":"f32""#, "a dimension"),
        (r#""name":"z","shape":[1.5],"dtype":"f32""#, "a dimension"),
        (r#""name":"z","shape":[1],"dtype":"f33""#, "not a dtype"),
        (r#""name":"z","shape":[1]"#, "no \"dtype\""),
        (r#""name":"z","dtype":"f32""#, "no \"shape\""),
        (r#""shape":[1],"dtype":"f32""#, "no \"name\""),
        (r#""name":"z","shape":[1],"dtype":"f32","alias_of":"z""#, "not defined"),
        (r#""name":"z","shape":[1],"dtype":"f32","alias_of":"y""#, "was freed"),
        (r#""name":"z","shape":[1],"dtype":"f32","mutates":true"#, "no `alias_of`"),
        (r#""name":"z","shape":[1],"dtype":"f32","aliasOf":"x""#, "nearly \"alias_of\""),
        (r#""name":"z","shape":[1],"dtype":"f32","device":"cpu.""#, "not a device"),
        (&too_many, "64 dimensions"),
    ];
    for (output, words) in outputs {
        assert_refused(read(&format!(r#"{CLEAN}{{"op":"a","outputs":[{{{output}}}]}}"#)), 6, words);
    }
}

#[test]
fn elements_of_less_than_a_byte_are_packed() {
    for (dtype, bytes) in [("int4", 501), ("torch.uint4", 501), ("NF4", 501), ("int2", 251), ("fp8", 1001)] {
        let line = format!(r#"{{"op":"a","outputs":[{{"name":"x","shape":[1001],"dtype":"{dtype}"}}]}}"#);
        assert_eq!(read(&line).unwrap().estimate().peak_bytes(), bytes, "{dtype}");
    }
}

#[test]
fn empty_endless_and_deeply_nested_input_is_refused() {
    assert_refused(read(" \n"), 1, "empty");
    assert_refused(OpTrace::read(io::repeat(b' ')), 1, "longer than the limit");
    assert_refused(OpTrace::read(&b"{\"op\":\"\xff\"}"[..]), 1, "UTF-8");
    assert_refused(read(&format!(r#"{{"op":"a","note":{}"#, "[".repeat(1_000_000))), 1, "EOF");
}
