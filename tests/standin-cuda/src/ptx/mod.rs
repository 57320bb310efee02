//! An interpreter for the part of PTX that elementwise kernels use, so that the shipped PTX is what is tested.
//! Threads run one after another; there is no shared memory and no barrier.

mod float16;
mod parse;

use std::collections::BTreeMap;
use std::sync::Arc;

pub(crate) use parse::module;

use crate::clock::Moment;
use crate::memory::Memory;
use crate::status::{Outcome, require};

/// The first registers of every kernel.
const SPECIAL_REGISTERS: [&str; 4] = ["%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x"];

#[derive(Debug, Default)]
pub(crate) struct Kernel {
    /// The offset and size of each parameter.
    pub parameters: Vec<(usize, usize)>,
    registers: usize,
    code: Vec<Instruction>,
}

#[derive(Debug)]
struct Instruction {
    /// Runs only if this predicate register has this value.
    guard: Option<(usize, bool)>,
    operation: Operation,
    operands: [Operand; 4],
}

/// A register, if any, plus a constant. A label stands for its place in the code, a parameter for its offset.
#[derive(Clone, Copy, Debug, Default)]
struct Operand {
    register: Option<usize>,
    constant: u64,
}

#[derive(Clone, Copy, Debug)]
enum Operation {
    /// A function of three operands, cut to a mask, goes to the first operand.
    Compute(fn(u64, u64, u64) -> u64, u64),
    LoadParameter(usize),
    Load(usize),
    Store(usize),
    Branch,
    Return,
}

#[derive(Clone, Debug)]
pub(crate) struct Launch {
    pub kernel: Arc<Kernel>,
    pub blocks: u32,
    pub threads: u32,
    pub parameters: Vec<u8>,
}

impl Launch {
    pub fn run(&self, memory: &mut Memory, moment: &Moment) -> Outcome {
        let (mut read, mut written) = (Runs::default(), Runs::default());
        let mut registers = vec![0; self.kernel.registers];
        for (block, thread) in (0..self.blocks).flat_map(|b| (0..self.threads).map(move |t| (b, t))) {
            registers[..4].copy_from_slice(&[thread, self.threads, block, self.blocks].map(u64::from));
            self.run_thread(&mut registers, |address, bytes, writes| {
                require(address.is_multiple_of(bytes.len() as u64), "a misaligned access")?;
                if writes { &mut written } else { &mut read }.add(address, bytes.len());
                if writes {
                    memory.store(address, bytes, moment)
                } else {
                    memory.load(address, bytes, moment)
                }
            })?;
        }
        for (runs, writes) in [(read, false), (written, true)] {
            runs.0
                .iter()
                .try_for_each(|(&start, &end)| memory.touch(start, (end - start) as usize, writes, moment))?;
        }
        Ok(())
    }

    fn run_thread(
        &self,
        registers: &mut [u64],
        mut access: impl FnMut(u64, &mut [u8], bool) -> Outcome,
    ) -> Outcome {
        let code = self.kernel.code.as_slice();
        let mut next = 0;
        loop {
            let Instruction { guard, operation, operands: [first, a, b, c] } = &code[next];
            next += 1;
            if matches!(*guard, Some((register, wanted)) if (registers[register] != 0) != wanted) {
                continue;
            }
            let value = |operand: &Operand| match operand.register {
                Some(register) => registers[register].wrapping_add(operand.constant),
                None => operand.constant,
            };
            let mut bytes = [0; 8];
            let result = match *operation {
                Operation::Compute(function, mask) => function(value(a), value(b), value(c)) & mask,
                Operation::LoadParameter(len) => {
                    let parameter = self.parameters.get(value(a) as usize..).and_then(|rest| rest.get(..len));
                    bytes[..len].copy_from_slice(parameter.ok_or("a read beyond the parameters")?);
                    u64::from_le_bytes(bytes)
                }
                Operation::Load(len) => {
                    access(value(a), &mut bytes[..len], false)?;
                    u64::from_le_bytes(bytes)
                }
                Operation::Store(len) => {
                    access(value(first), &mut value(a).to_le_bytes()[..len], true)?;
                    continue;
                }
                Operation::Branch => {
                    next = value(first) as usize;
                    continue;
                }
                Operation::Return => return Ok(()),
            };
            registers[first.register.ok_or("the result has no register")?] = result;
        }
    }
}

/// A set of addresses, as the start and end of each run.
#[derive(Default)]
struct Runs(BTreeMap<u64, u64>);

impl Runs {
    fn add(&mut self, start: u64, len: usize) {
        let end = start + len as u64;
        let end = self.0.remove(&end).unwrap_or(end);
        match self.0.range_mut(..=start).next_back() {
            Some((_, before)) if *before >= start => *before = end.max(*before),
            _ => drop(self.0.insert(start, end)),
        }
    }
}
