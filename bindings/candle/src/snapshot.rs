//! Undoes what forward passes write to a model, such as a batch norm's running statistics.

use candle_core::{Result, Tensor, Var};

use crate::storage;

/// Variables' values, which are put back when this is dropped.
#[derive(Debug)]
pub struct Snapshot<'v>(Vec<(&'v Var, Tensor)>);

impl<'v> Snapshot<'v> {
    pub fn take(variables: &'v [Var]) -> Result<Self> {
        let values = variables.iter().map(|variable| Ok((variable, storage::copy(variable)?)));
        Ok(Self(values.collect::<Result<_>>()?))
    }

    /// Leaves the variables as they are now.
    pub fn discard(mut self) {
        self.0.clear();
    }
}

impl Drop for Snapshot<'_> {
    fn drop(&mut self) {
        for (variable, value) in &self.0 {
            // The shapes agree, so only a lost device fails here, and its next operation will say so.
            let _ = variable.set(value);
        }
    }
}
