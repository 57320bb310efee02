//! Users' own rules for what an operator needs.

use super::dtype::Dtype;
use super::inspect::Operator;
use super::jsonl::is_in_place;
use super::{Kind, Op, OpTrace, Output};
use crate::trace::input::Cause;
use crate::trace::text::Quoted;
use crate::{Error, Result};

/// What one call of an operator needs, where the trace does not say. See [`OpTrace::with_rule`].
///
/// No rule overrides an output's own `alias_of`.
///
/// ```
/// use tensorheap::trace::{Rule, TraceBuilder};
///
/// let mut step = TraceBuilder::new();
/// let x = step.argument("x", &[1000], "u8");
/// step.op("my_view", &[x], &[10, 100]);
/// let trace = step.finish()?.with_rule("my_view", |_| Rule::AliasOfInput(0))?;
/// assert_eq!(trace.estimate().peak_bytes(), 1000);
/// # Ok::<(), tensorheap::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// What the trace says.
    #[default]
    AsTraced,
    /// This many bytes more while it runs, on the device of its first output or input.
    ///
    /// The workspace becomes one more output, with a `del` right after it on the same line.
    Workspace(u64),
    /// Its outputs share the storage of the input at this position.
    #[doc(alias = "thunder_alias_operator_list")]
    AliasOfInput(usize),
    /// Its outputs are the input at this position, changed in place.
    InPlace(usize),
    /// It only keeps books: its outputs are empty.
    Nothing,
}

impl OpTrace {
    /// This trace, with `rule` deciding for each call of the operator of this name.
    ///
    /// ```
    /// use tensorheap::trace::{Rule, TraceBuilder};
    ///
    /// let mut step = TraceBuilder::new();
    /// let image = step.argument("image", &[1000], "u8");
    /// step.op("conv", &[image], &[500]);
    /// let trace = step.finish()?;
    ///
    /// let trace = trace.with_rule("conv", |conv| Rule::Workspace(conv.inputs().map(|x| 9 * x.bytes()).sum()))?;
    /// assert_eq!((trace.estimate().peak_bytes(), trace.estimate().final_bytes()), (10_500, 1500));
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    #[doc(alias = "register_memory_calculate_function")]
    pub fn with_rule(&self, operator: &str, mut rule: impl FnMut(Operator<'_>) -> Rule) -> Result<Self> {
        let mut copy = Rewrite { old: self, new: Self::default(), renumbered: Vec::new() };
        for (op, view) in self.ops.iter().zip(self.operators()) {
            let applies = op.kind == Kind::Compute && view.name() == operator;
            let rule = if applies { rule(view) } else { Rule::AsTraced };
            copy.add(op, rule).map_err(|cause| Error::format(Some(view.line()), cause))?;
        }
        Ok(copy.new)
    }
}

struct Rewrite<'a> {
    old: &'a OpTrace,
    new: OpTrace,
    /// Each old tensor's number in the new trace.
    renumbered: Vec<u32>,
}

impl Rewrite<'_> {
    fn add(&mut self, op: &Op, rule: Rule) -> Result<(), Cause> {
        let Self { old, new, renumbered } = self;
        let (name, inputs) = (old.op_name(op), old.inputs(op));
        let device_of = |tensor| old.tensor_info(tensor).device();
        new.begin(op.line, name, op.cost_ns)?;
        inputs.iter().try_for_each(|&input| new.input(renumbered[input as usize]))?;

        for tensor in op.outputs.clone() {
            let entry = &old.tensors[tensor as usize];
            let mut output = Output {
                device: Some(device_of(tensor)),
                role: old.storage_of(tensor).role,
                mutates: entry.mutates,
                ..Output::new(old.tensor_name(tensor), old.shape(tensor), entry.dtype)
            };
            match rule {
                _ if entry.base != tensor => output.alias_of = Some(renumbered[entry.base as usize]),
                Rule::AliasOfInput(position) | Rule::InPlace(position) => {
                    let missing =
                        || format!("the rule for {} names input {position}, which it lacks", Quoted(name));
                    output.alias_of = Some(renumbered[*inputs.get(position).ok_or_else(missing)? as usize]);
                    output.mutates = matches!(rule, Rule::InPlace(_)) || is_in_place(name);
                }
                Rule::Nothing => output.shape = &[0],
                Rule::AsTraced | Rule::Workspace(_) => {}
            }
            renumbered.push(new.output(&output)?);
        }

        if let Rule::Workspace(bytes) = rule {
            let device = op.outputs.clone().chain(inputs.iter().copied()).next().map(device_of);
            let mut label = format!("workspace of line {}", op.line);
            // An earlier rule may have given this operator a workspace already.
            while old.find(&label).is_ok() || new.find(&label).is_ok() {
                label.push('+');
            }
            let workspace = new.output(&Output { device, ..Output::new(&label, &[bytes], Dtype::BYTE) })?;
            new.begin(op.line, "del", None)?;
            new.input(workspace)?;
        }
        Ok(())
    }
}
