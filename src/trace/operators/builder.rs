//! Describing a step in code.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{array, fmt};

use super::dtype::Dtype;
use super::view::{self, View};
use super::{Kind, OpTrace, Output, device_name};
use crate::trace::example::example;
use crate::trace::input::{self, Cause};
use crate::trace::text::Quoted;
use crate::{Error, Result};

/// A tensor in a [`TraceBuilder`]. It has a shape and strides, and no data.
///
/// ```
/// use tensorheap::trace::{Symbol, TraceBuilder};
///
/// fn linear(step: &mut TraceBuilder, x: Symbol, features: u64) -> Symbol {
///     let [batch, width] = step.shape(x)[..] else { panic!("a matrix") };
///     let weight = step.argument("weight", &[features, width], "f32");
///     step.op("linear", &[x, weight], &[batch, features])
/// }
/// let mut step = TraceBuilder::new();
/// let x = step.argument("x", &[8, 128], "f32");
/// let y = linear(&mut step, x, 10);
/// assert_eq!(step.shape(y), [8, 10]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Symbol {
    builder: u64,
    tensor: u32,
}

/// Builds an [`OpTrace`] from calls that read like the step itself.
///
/// It follows strides, so it knows whether a `reshape` or a `contiguous` copies. A tensor lives until
/// [`del`](Self::del). Calls do not fail one by one: [`finish`](Self::finish) returns the first mistake.
///
/// ```
/// use tensorheap::trace::TraceBuilder;
///
/// let mut step = TraceBuilder::new();
/// step.device("cuda:0");
/// let x = step.argument("x", &[64, 1024], "bf16");
/// let w = step.argument("w", &[3072, 1024], "bf16");
/// let qkv = step.op("linear", &[x, w], &[64, 3072]);
/// step.cost_ns(40_000);
/// let parts = step.split(qkv, 1, &[1024; 3]);
/// let heads = step.reshape(parts[0], &[64, 16, 64]); // a view
/// let flat = step.reshape(heads, &[65_536]); // a copy: the rows have gaps
/// step.in_place("mul_", flat, &[]);
///
/// assert_eq!(step.finish()?.estimate().peak_bytes(), 2 * (64 + 3072 + 192 + 64) * 1024);
/// # Ok::<(), tensorheap::Error>(())
/// ```
pub struct TraceBuilder {
    id: u64,
    trace: OpTrace,
    /// The view of each tensor.
    views: Vec<View>,
    device: String,
    mistake: Option<Error>,
}

/// One output of a call.
struct Made<'a> {
    name: Option<&'a str>,
    view: View,
    dtype: Dtype,
    place: Place,
}

enum Place {
    On(String),
    Shared { base: u32, mutates: bool },
}

impl Default for TraceBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl TraceBuilder {
    /// An empty step, with its arguments on the `cpu`.
    pub fn new() -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, trace: OpTrace::default(), views: Vec::new(), device: "cpu".into(), mistake: None }
    }

    /// The trace, or the first mistake. Its line is the place of the operator, counted from 1.
    pub fn finish(self) -> Result<OpTrace> {
        self.mistake.map_or(Ok(self.trace), Err)
    }

    /// A tensor's dimensions. There are none if the call that made it was a mistake, or came after one.
    pub fn shape(&self, x: Symbol) -> &[u64] {
        self.view_of(x).map_or(&[], |view| &view.shape)
    }

    /// Puts later arguments, and the outputs of operators without inputs, on this device.
    #[doc = example!(step:
        "step.device(\"cuda\");",
        "step.argument(\"w\", &[100], \"u8\");",
        "assert_eq!(step.finish()?.estimate().device(), \"cuda:0\");"
    )]
    pub fn device(&mut self, device: &str) {
        self.device = device.into();
    }

    /// Says how long the last operator runs.
    pub fn cost_ns(&mut self, cost_ns: u64) {
        if let Some(op) = self.trace.ops.last_mut() {
            op.cost_ns = Some(cost_ns);
        }
    }

    /// A contiguous tensor from the caller, who holds it until [`clear`](Self::clear).
    pub fn argument(&mut self, name: &str, shape: &[u64], dtype: &str) -> Symbol {
        let place = Place::On(self.device.clone());
        let made = Dtype::parse(dtype).map(|dtype| Made {
            name: Some(name),
            view: View::contiguous(shape),
            dtype,
            place,
        });
        let first = self.add("argument", &[], made.map(|made| [made]));
        self.symbol(first, 0)
    }

    /// Drops these names. A storage is freed with its last name, unless the caller holds it.
    #[doc = example!(step:
        "let y = step.elementwise(\"relu\", &[x]);",
        "step.del(&[x, y]);",
        "assert_eq!(step.finish()?.estimate().final_bytes(), 24);"
    )]
    pub fn del(&mut self, tensors: &[Symbol]) {
        self.add("del", tensors, Ok([]));
    }

    /// The caller lets go of these arguments.
    #[doc = example!(step:
        "step.del(&[x]);",
        "step.clear(&[x]);",
        "assert_eq!(step.finish()?.estimate().final_bytes(), 0);"
    )]
    #[doc(alias = "clear_mutable_collection")]
    pub fn clear(&mut self, arguments: &[Symbol]) {
        self.add("clear", arguments, Ok([]));
    }

    /// An operator with one new, contiguous output, of its first input's type and on its device.
    #[doc = example!(step:
        "step.op(\"sum\", &[x], &[2]);",
        "assert_eq!(step.finish()?.estimate().peak_bytes(), 24 + 8);"
    )]
    pub fn op(&mut self, name: &str, inputs: &[Symbol], shape: &[u64]) -> Symbol {
        self.one(name, inputs, self.fresh(inputs, View::contiguous(shape)))
    }

    /// An operator with any number of new outputs, each given by its shape and type.
    ///
    /// With no outputs it only keeps books, and costs nothing.
    ///
    /// ```
    /// let mut step = tensorheap::trace::TraceBuilder::new();
    /// let x = step.argument("x", &[8, 128], "f32");
    /// let [_values, _indices] = step.op_with("max", &[x], [(&[8], "f32"), (&[8], "i64")]);
    /// let [] = step.op_with("check_shape", &[x], []);
    /// assert_eq!(step.finish()?.estimate().peak_bytes(), 4096 + 32 + 64);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn op_with<const N: usize>(
        &mut self,
        name: &str,
        inputs: &[Symbol],
        outputs: [(&[u64], &str); N],
    ) -> [Symbol; N] {
        let describe = |(shape, dtype)| {
            Ok(Made { dtype: Dtype::parse(dtype)?, ..self.fresh(inputs, View::contiguous(shape))? })
        };
        let first =
            self.add(name, inputs, outputs.into_iter().map(describe).collect::<Result<Vec<_>, Cause>>());
        array::from_fn(|offset| self.symbol(first, offset))
    }

    /// An operator whose output has its inputs' broadcast shape, and the first one's type and memory order.
    #[doc = example!(step:
        "let column = step.argument(\"column\", &[2, 1], \"f32\");",
        "let y = step.elementwise(\"add\", &[column, x]);",
        "assert_eq!(step.shape(y), [2, 3]);"
    )]
    pub fn elementwise(&mut self, name: &str, inputs: &[Symbol]) -> Symbol {
        let shapes = || inputs.iter().map(|&x| self.shape(x));
        let made = view::broadcast(shapes())
            .ok_or_else(|| format!("the shapes {:?} do not broadcast", shapes().collect::<Vec<_>>()))
            .and_then(|shape| {
                let model =
                    inputs.iter().filter_map(|&x| self.view_of(x).ok()).find(|view| view.shape == shape);
                self.fresh(inputs, model.map_or_else(|| View::contiguous(&shape), View::repacked))
            });
        self.one(name, inputs, made)
    }

    /// An operator that writes to `target` and returns it under a new name, reading `others` too.
    #[doc = example!(step:
        "step.in_place(\"relu_\", x, &[]);",
        "assert_eq!(step.finish()?.estimate().peak_bytes(), 24);"
    )]
    pub fn in_place(&mut self, name: &str, target: Symbol, others: &[Symbol]) -> Symbol {
        let place = Place::Shared { base: target.tensor, mutates: true };
        let made = self.shared(target, |view| Ok(view.clone())).map(|made| Made { place, ..made });
        self.one(name, &[&[target], others].concat(), made)
    }

    /// An operator that returns its input under a new name, such as `detach`.
    #[doc = example!(step:
        "step.alias(\"detach\", x);",
        "assert_eq!(step.finish()?.estimate().peak_bytes(), 24);"
    )]
    pub fn alias(&mut self, name: &str, x: Symbol) -> Symbol {
        self.one(name, &[x], self.shared(x, |view| Ok(view.clone())))
    }

    /// Waits for a collective. Its pending result, made by [`op`](Self::op), counts once.
    ///
    /// ```
    /// let mut step = tensorheap::trace::TraceBuilder::new();
    /// let shard = step.argument("shard", &[100], "u8");
    /// let pending = step.op("all_gather", &[shard], &[800]);
    /// let _whole = step.wait(pending);
    /// step.del(&[pending]);
    /// assert_eq!(step.finish()?.estimate().final_bytes(), 900);
    /// # Ok::<(), tensorheap::Error>(())
    /// ```
    pub fn wait(&mut self, pending: Symbol) -> Symbol {
        self.alias("wait", pending)
    }

    /// A view with two dimensions swapped.
    pub fn transpose(&mut self, x: Symbol, a: usize, b: usize) -> Symbol {
        let made = self.shared(x, |view| {
            let mut order: Vec<_> = (0..view.shape.len()).collect();
            let swapped = (a.max(b) < order.len()).then(|| order.swap(a, b));
            swapped.and_then(|()| view.permuted(&order)).ok_or_else(|| no_dimension(view, a.max(b)))
        });
        self.one("transpose", &[x], made)
    }

    /// A view with the dimensions in this order.
    pub fn permute(&mut self, x: Symbol, order: &[usize]) -> Symbol {
        let wrong = |view: &View| format!("{order:?} is no order for the shape {:?}", view.shape);
        self.one("permute", &[x], self.shared(x, |view| view.permuted(order).ok_or_else(|| wrong(view))))
    }

    /// A view broadcast to this shape.
    #[doc = example!(step:
        "step.expand(x, &[1000, 2, 3]);",
        "assert_eq!(step.finish()?.estimate().peak_bytes(), 24);"
    )]
    pub fn expand(&mut self, x: Symbol, shape: &[u64]) -> Symbol {
        let wrong = |view: &View| format!("the shape {:?} does not expand to {shape:?}", view.shape);
        self.one("expand", &[x], self.shared(x, |view| view.expanded(shape).ok_or_else(|| wrong(view))))
    }

    /// A view of every `step`th element in a range of one dimension.
    pub fn slice(&mut self, x: Symbol, dim: usize, range: Range<u64>, step: u64) -> Symbol {
        let made = self.shared(x, |view| {
            let extent = *view.shape.get(dim).ok_or_else(|| no_dimension(view, dim))?;
            if range.start > range.end || range.end > extent || step == 0 {
                return Err(format!("{range:?} in steps of {step} is no slice of {extent} elements"));
            }
            Ok(view.sliced(dim, range.end - range.start, step))
        });
        self.one("slice", &[x], made)
    }

    /// Views of consecutive parts of one dimension, whose sizes add up to it.
    #[doc = example!(step:
        "let parts = step.split(x, 1, &[1, 2]);",
        "assert_eq!(step.shape(parts[1]), [2, 2]);"
    )]
    pub fn split(&mut self, x: Symbol, dim: usize, sizes: &[u64]) -> Vec<Symbol> {
        let made = self.view_of(x).and_then(|view| {
            let extent = *view.shape.get(dim).ok_or_else(|| no_dimension(view, dim))?;
            if sizes.iter().try_fold(0u64, |sum, &size| sum.checked_add(size)) != Some(extent) {
                return Err(format!("the sizes {sizes:?} do not add up to {extent}"));
            }
            let part = |&size| self.shared(x, |view| Ok(view.sliced(dim, size, 1)));
            sizes.iter().map(part).collect::<Result<Vec<_>, Cause>>()
        });
        let first = self.add("split", &[x], made);
        (0..sizes.len()).map(|offset| self.symbol(first, offset)).collect()
    }

    /// A view in another shape. It is a mistake if the strides do not allow one.
    pub fn view(&mut self, x: Symbol, shape: &[u64]) -> Symbol {
        let wrong = || format!("these strides allow no view as {shape:?}; `reshape` would copy");
        self.one("view", &[x], self.shared(x, |view| reshaped(view, shape)?.ok_or_else(wrong)))
    }

    /// A view in another shape if the strides allow one, and a copy otherwise.
    #[doc = example!(step:
        "let turned = step.transpose(x, 0, 1);",
        "step.reshape(turned, &[6]);",
        "assert_eq!(step.finish()?.estimate().peak_bytes(), 48);"
    )]
    pub fn reshape(&mut self, x: Symbol, shape: &[u64]) -> Symbol {
        let made = self.view_of(x).and_then(|view| match reshaped(view, shape)? {
            Some(view) => self.shared(x, |_| Ok(view)),
            None => self.fresh(&[x], View::contiguous(shape)),
        });
        self.one("reshape", &[x], made)
    }

    /// The tensor itself if it is contiguous, and a copy otherwise.
    pub fn contiguous(&mut self, x: Symbol) -> Symbol {
        match self.view_of(x) {
            Ok(view) if !view.is_contiguous() => self.op("contiguous", &[x], &view.shape.clone()),
            _ => self.alias("contiguous", x),
        }
    }

    /// The tensor itself if it has this type, and a converted copy otherwise.
    #[doc = example!(step:
        "step.cast(x, \"bf16\");",
        "assert_eq!(step.finish()?.estimate().peak_bytes(), 24 + 12);"
    )]
    pub fn cast(&mut self, x: Symbol, dtype: &str) -> Symbol {
        match (self.copy_of(x), Dtype::parse(dtype)) {
            (Ok(copy), Ok(dtype)) if copy.dtype == dtype => self.alias("to", x),
            (copy, dtype) => self.one("to", &[x], copy.and_then(|copy| Ok(Made { dtype: dtype?, ..copy }))),
        }
    }

    /// The tensor itself if it is on this device, and a copy there otherwise.
    pub fn to(&mut self, x: Symbol, device: &str) -> Symbol {
        let device = device_name(device);
        match self.copy_of(x) {
            Ok(Made { place: Place::On(own), .. }) if own == device => self.alias("to", x),
            copy => self.one("to", &[x], copy.map(|copy| Made { place: Place::On(device), ..copy })),
        }
    }

    fn view_of(&self, x: Symbol) -> Result<&View, Cause> {
        let view = self.views.get(x.tensor as usize).filter(|_| x.builder == self.id);
        view.ok_or_else(|| "a tensor belongs to another builder".into())
    }

    /// New storage, of the first input's type and on its device.
    fn fresh(&self, inputs: &[Symbol], view: View) -> Result<Made<'static>, Cause> {
        let (dtype, device) = match inputs.first() {
            Some(&x) => {
                self.view_of(x)?;
                (self.trace.tensors[x.tensor as usize].dtype, self.trace.tensor_info(x.tensor).device())
            }
            None => (Dtype::F32, self.device.as_str()),
        };
        Ok(Made { name: None, view, dtype, place: Place::On(device.into()) })
    }

    fn copy_of(&self, x: Symbol) -> Result<Made<'static>, Cause> {
        self.fresh(&[x], self.view_of(x)?.repacked())
    }

    /// Another view of the storage of `x`.
    fn shared(
        &self,
        x: Symbol,
        derive: impl FnOnce(&View) -> Result<View, Cause>,
    ) -> Result<Made<'static>, Cause> {
        let view = derive(self.view_of(x)?)?;
        let dtype = self.trace.tensors[x.tensor as usize].dtype;
        Ok(Made { name: None, view, dtype, place: Place::Shared { base: x.tensor, mutates: false } })
    }

    fn one(&mut self, name: &str, inputs: &[Symbol], made: Result<Made<'_>, Cause>) -> Symbol {
        let keyword = || format!("{} is a keyword; the builder has a method for it", Quoted(name));
        let made = if Kind::of(name).0 == Kind::Compute { made } else { Err(keyword()) };
        let first = self.add(name, inputs, made.map(|made| [made]));
        self.symbol(first, 0)
    }

    /// Adds an operator, and returns the number of its first output unless there has been a mistake.
    fn add<'a>(
        &mut self,
        name: &str,
        inputs: &[Symbol],
        outputs: Result<impl IntoIterator<Item = Made<'a>>, Cause>,
    ) -> Option<u32> {
        if self.mistake.is_some() {
            return None;
        }
        let (line, first) = (self.trace.len() as u64 + 1, self.views.len() as u32);
        let added = input::checked_line(line).and_then(|number| {
            let added = outputs.and_then(|outputs| self.try_add(number, name, inputs, outputs));
            added.map_err(|cause| Error::format(Some(line), format!("{}: {cause}", Quoted(name))))
        });
        self.mistake = added.err();
        self.mistake.is_none().then_some(first)
    }

    fn try_add<'a>(
        &mut self,
        line: u32,
        name: &str,
        inputs: &[Symbol],
        outputs: impl IntoIterator<Item = Made<'a>>,
    ) -> Result<(), Cause> {
        self.trace.begin(line, name, None)?;
        for &x in inputs {
            self.view_of(x)?;
            self.trace.input(x.tensor)?;
        }
        for made in outputs {
            let numbered = format!("%{}", self.views.len());
            let mut output = Output::new(made.name.unwrap_or(&numbered), &made.view.shape, made.dtype);
            match made.place {
                Place::On(ref device) => output.device = Some(device),
                Place::Shared { base, mutates } => (output.alias_of, output.mutates) = (Some(base), mutates),
            }
            self.trace.output(&output)?;
            self.views.push(made.view);
        }
        Ok(())
    }

    fn symbol(&self, first: Option<u32>, offset: usize) -> Symbol {
        Symbol { builder: self.id, tensor: first.map_or(u32::MAX, |first| first + offset as u32) }
    }
}

impl fmt::Debug for TraceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TraceBuilder")
            .field("operators", &self.trace.len())
            .field("mistake", &self.mistake)
            .finish_non_exhaustive()
    }
}

fn reshaped(view: &View, shape: &[u64]) -> Result<Option<View>, Cause> {
    if view.elements() != View::contiguous(shape).elements() {
        return Err(format!("the shapes {:?} and {shape:?} differ in their number of elements", view.shape));
    }
    Ok(view.reshaped(shape))
}

fn no_dimension(view: &View, dim: usize) -> Cause {
    format!("the shape {:?} has no dimension {dim}", view.shape)
}
