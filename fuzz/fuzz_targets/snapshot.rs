//! PyTorch's snapshots: any bytes are refused or explained, and a sound file has the figures of the run that made it.

#![no_main]

use std::collections::{BTreeMap, HashMap};

use arbitrary::Arbitrary;
use tensorheap::trace::pytorch::{self, Mode};
use tensorheap::trace::snapshot::{self, Device};

#[allow(dead_code, reason = "a pickle has no lines")]
mod trace_text;

#[derive(Arbitrary, Debug)]
enum Action {
    /// Allocates at this address, or frees what is there.
    Toggle {
        address: u8,
        bytes: u16,
        shift: u8,
        line: u8,
    },
    Reserve(u8),
    Release(u8),
    Fail {
        bytes: u32,
        free: u32,
    },
}

#[derive(Arbitrary, Debug)]
struct Case {
    /// How many actions are older than the history.
    forgotten: u8,
    damage: Option<Vec<trace_text::Splice>>,
    #[arbitrary(with = trace_text::all_that_follow)]
    actions: Vec<Action>,
}

/// Writes as Python does: a text that was written before comes from the memo.
#[derive(Default)]
struct Writer {
    bytes: Vec<u8>,
    memo: HashMap<&'static str, u8>,
}

impl Writer {
    fn raw(&mut self, opcodes: &[u8]) -> &mut Self {
        self.bytes.extend(opcodes);
        self
    }

    fn text(&mut self, text: &'static str) -> &mut Self {
        if let Some(&slot) = self.memo.get(text) {
            return self.raw(&[b'h', slot]);
        }
        self.memo.insert(text, self.memo.len() as u8);
        self.raw(&[0x8c, text.len() as u8]).raw(text.as_bytes()).raw(b"\x94")
    }

    fn number(&mut self, key: &'static str, number: u64) -> &mut Self {
        self.text(key).raw(b"\x8a\x08").raw(&number.to_le_bytes())
    }

    fn event(&mut self, action: &'static str, address: u64, bytes: u64, line: u8) {
        self.raw(b"}(").text("action").text(action).number("size", bytes);
        self.number(if action == "oom" { "device_free" } else { "addr" }, address);
        let function = ["forward", "__init__", "<b>\x1b"][usize::from(line % 3)];
        self.text("frames").raw(b"]}(").text("filename").text("a.py").text("name").text(function);
        self.number("line", (line % 8).into()).raw(b"uau");
    }
}

impl Case {
    /// The file, and the peaks of allocated and reserved bytes since its history began.
    fn run(&self) -> (Vec<u8>, (u64, u64)) {
        let (mut out, mut live, mut reserved) = (Writer::default(), BTreeMap::new(), 0);
        let mut peaks = (0, 0);
        out.raw(b"\x80\x04}(").text("device_traces").raw(b"]](");
        for (index, action) in self.actions.iter().enumerate() {
            let (name, address, bytes, line) = match *action {
                Action::Toggle { address, bytes, shift, line } => {
                    let (address, bytes) = (u64::from(address % 32), u64::from(bytes) << (shift % 16));
                    if let Some(bytes) = live.remove(&address) {
                        ("free_completed", address, bytes, line)
                    } else {
                        live.insert(address, bytes);
                        ("alloc", address, bytes, line)
                    }
                }
                Action::Reserve(pages) => {
                    reserved += u64::from(pages) << 21;
                    ("segment_alloc", 0, u64::from(pages) << 21, 0)
                }
                Action::Release(pages) => {
                    let bytes = reserved.min(u64::from(pages) << 21);
                    reserved -= bytes;
                    ("segment_free", 0, bytes, 0)
                }
                Action::Fail { bytes, free } => ("oom", free.into(), bytes.into(), 0),
            };
            let now = (live.values().sum(), reserved);
            if index < self.forgotten.into() {
                peaks = now;
            } else {
                peaks = (peaks.0.max(now.0), peaks.1.max(now.1));
                out.event(name, address, bytes, line);
            }
        }
        out.raw(b"ea").text("segments").raw(b"]}(").number("address", 0).number("total_size", reserved);
        out.text("blocks").raw(b"](");
        for (address, bytes) in live {
            out.raw(b"}(").number("address", address).number("size", bytes);
            out.text("state").text("active_allocated").raw(b"u");
        }
        out.raw(b"euau.");
        (out.bytes, peaks)
    }
}

/// What holds for every device that was explained.
fn exercise(device: &Device) {
    let peak = device.peak_allocated_bytes;
    assert_eq!(device.holders.iter().map(|holder| holder.bytes).sum::<u64>(), peak);
    assert!(
        device.final_allocated_bytes <= peak && device.final_reserved_bytes <= device.peak_reserved_bytes
    );
    assert!(device.growth.iter().all(|growth| growth.bytes <= peak));
    trace_text::check_plot(&device.plot("fuzz"));
    for mode in [Mode::Default, Mode::Expandable] {
        let ample = pytorch::replay(&device.allocations, mode, None);
        assert!(ample.peak_reserved_bytes >= peak);
        let capacity = peak + (ample.peak_reserved_bytes - peak) / 2;
        let tight = pytorch::replay(&device.allocations, mode, Some(capacity));
        assert!(tight.peak_reserved_bytes <= capacity);
        assert!(tight.ran_out_at.is_some() || tight.peak_reserved_bytes >= peak);
    }
}

libfuzzer_sys::fuzz_target!(|case: Case| {
    let (mut file, peaks) = case.run();
    case.damage.iter().flatten().for_each(|splice| splice.apply(&mut file));
    let read = snapshot::read(&file[..]);
    match &read {
        Ok(devices) => devices.iter().for_each(exercise),
        Err(error) => assert!(!error.to_string().contains(char::is_control), "{error:?}"),
    }
    if case.damage.is_none() {
        let device = &read.unwrap()[0];
        assert_eq!((device.peak_allocated_bytes, device.peak_reserved_bytes), peaks);
    }
});
