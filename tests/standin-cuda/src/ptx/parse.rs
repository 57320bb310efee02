//! Reads PTX as NVRTC prints it: one statement to a line.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Instruction, Kernel, Operand, Operation, SPECIAL_REGISTERS, float16};
use crate::status::Outcome;

/// The kernels of a module, by name.
pub(crate) fn module(text: &str) -> Outcome<HashMap<String, Arc<Kernel>>> {
    let entry = |text: &str| {
        let (name, rest) = text.split_once('(').ok_or("an entry has no parameters")?;
        Ok((name.trim().to_owned(), Arc::new(kernel(rest)?)))
    };
    text.split(".entry").skip(1).map(entry).collect()
}

fn kernel(text: &str) -> Outcome<Kernel> {
    let (parameters, body) = text.split_once(')').ok_or("an entry has no body")?;
    let mut kernel = Kernel::default();
    let mut symbols = HashMap::new();
    let mut offset = 0_usize;
    for declaration in parameters.split(',').filter(|text| !text.trim().is_empty()) {
        let (name, size, alignment) = parameter(declaration).ok_or_else(|| unknown(declaration))?;
        offset = offset.next_multiple_of(alignment);
        symbols.insert(name, offset as u64);
        kernel.parameters.push((offset, size));
        offset += size;
    }
    let mut statements = Vec::new();
    for line in body.lines().map(str::trim).filter(|line| !line.starts_with(['.', '/'])) {
        if let Some(label) = line.strip_suffix(':') {
            symbols.insert(label, statements.len() as u64);
        }
        statements.extend(line.strip_suffix(';'));
    }
    let mut names = Names { symbols, registers: SPECIAL_REGISTERS.to_vec() };
    for statement in statements {
        kernel.code.push(names.instruction(statement).ok_or_else(|| unknown(statement))?);
    }
    kernel.registers = names.registers.len();
    Ok(kernel)
}

fn unknown(text: &str) -> String {
    format!("the stand-in cannot interpret `{}`", text.trim())
}

/// The name, size and alignment.
fn parameter(declaration: &str) -> Option<(&str, usize, usize)> {
    match *declaration.split_whitespace().collect::<Vec<_>>() {
        [".param", kind, name] => size_of(kind.strip_prefix('.')?).map(|size| (name, size, size)),
        [".param", ".align", alignment, ".b8", array] => {
            let (name, size) = array.strip_suffix(']')?.split_once('[')?;
            Some((name, size.parse().ok()?, alignment.parse().ok()?))
        }
        _ => None,
    }
}

/// The bytes in a type such as `u32`.
fn size_of(kind: &str) -> Option<usize> {
    Some(kind.get(1..)?.parse::<usize>().ok()? / 8)
}

struct Names<'a> {
    symbols: HashMap<&'a str, u64>,
    registers: Vec<&'a str>,
}

impl<'a> Names<'a> {
    fn instruction(&mut self, statement: &'a str) -> Option<Instruction> {
        let mut words = statement.split([' ', '\t', ',']).filter(|word| !word.is_empty()).peekable();
        let guard = words.next_if(|word| word.starts_with('@')).map(|word| {
            let negated = word.strip_prefix("@!");
            (self.register(negated.unwrap_or(&word[1..])), negated.is_none())
        });
        let operation = operation(words.next()?)?;
        let mut operands = [Operand::default(); 4];
        for (index, word) in words.enumerate() {
            *operands.get_mut(index)? = self.operand(word.trim_matches(['[', ']']))?;
        }
        Some(Instruction { guard, operation, operands })
    }

    fn operand(&mut self, text: &'a str) -> Option<Operand> {
        let mut operand = Operand::default();
        for term in text.split('+') {
            if term.starts_with('%') {
                operand.register = Some(self.register(term));
            } else {
                let constant =
                    self.symbols.get(term).copied().or_else(|| Some(term.parse::<i64>().ok()? as u64));
                operand.constant = operand.constant.wrapping_add(constant?);
            }
        }
        Some(operand)
    }

    fn register(&mut self, name: &'a str) -> usize {
        self.registers.iter().position(|&known| known == name).unwrap_or_else(|| {
            self.registers.push(name);
            self.registers.len() - 1
        })
    }
}

/// Registers hold their bits zero-extended, so only operations that ignore the sign are here.
fn operation(opcode: &str) -> Option<Operation> {
    fn float(bits: u64) -> f32 {
        f32::from_bits(bits as u32)
    }
    let parts: Vec<_> = opcode.split('.').collect();
    let mut result = *parts.last()?;
    let function: fn(u64, u64, u64) -> u64 = match *parts {
        ["ret"] => return Some(Operation::Return),
        ["bra"] | ["bra", "uni"] => return Some(Operation::Branch),
        ["ld", "param", kind] => return Some(Operation::LoadParameter(size_of(kind)?)),
        ["ld", "global", kind] => return Some(Operation::Load(size_of(kind)?)),
        ["st", "global", kind] => return Some(Operation::Store(size_of(kind)?)),
        ["mov", _] | ["cvta", "to", "global", _] => |a, _, _| a,
        ["cvt", to @ ("u16" | "u32" | "u64"), "u32" | "u64"] => {
            result = to;
            |a, _, _| a
        }
        ["cvt", "f32", "f16"] => {
            result = "f32";
            |a, _, _| float16::widen(a as u16).to_bits().into()
        }
        ["cvt", "rn", "f16", "f32"] => |a, _, _| float16::narrow(float(a)).into(),
        ["cvt", "f64", "f32"] => {
            result = "f64";
            |a, _, _| f64::from(float(a)).to_bits()
        }
        ["cvt", "rn", "f32", "f64"] => |a, _, _| (f64::from_bits(a) as f32).to_bits().into(),
        ["div", "rn", "f64"] => |a, b, _| (f64::from_bits(a) / f64::from_bits(b)).to_bits(),
        ["add", "rn", "f32"] => |a, b, _| (float(a) + float(b)).to_bits().into(),
        ["mul", "rn", "f32"] => |a, b, _| (float(a) * float(b)).to_bits().into(),
        ["add", "s32" | "s64"] => |a, b, _| a.wrapping_add(b),
        ["sub", "s32" | "s64"] => |a, b, _| a.wrapping_sub(b),
        ["mul", "lo", _] => |a, b, _| a.wrapping_mul(b),
        ["mul", "wide", "u32"] => {
            result = "u64";
            |a, b, _| a * b
        }
        ["div", "u32" | "u64"] => |a, b, _| a.checked_div(b).unwrap_or(u64::MAX),
        ["and", _] => |a, b, _| a & b,
        ["or", _] => |a, b, _| a | b,
        ["shl", _] => |a, b, _| a << b,
        ["shr", "u32" | "u64"] => |a, b, _| a >> b,
        ["bfe", "u32"] => |a, start, len| a >> start & ((1 << len) - 1),
        ["selp", _] => |a, b, choice| if choice != 0 { a } else { b },
        ["setp", "eq", "s64" | "u64"] => |a, b, _| (a == b).into(),
        ["setp", "ne", "s32"] => |a, b, _| (a as u32 != b as u32).into(),
        ["setp", "lt", "u32" | "u64"] => |a, b, _| (a < b).into(),
        ["setp", "gt", "u32" | "u64"] => |a, b, _| (a > b).into(),
        ["setp", "ge", "u32" | "u64"] => |a, b, _| (a >= b).into(),
        _ => return None,
    };
    Some(Operation::Compute(function, u64::MAX >> (64 - 8 * size_of(result)?)))
}
