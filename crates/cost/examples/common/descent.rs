//! The search that both fits use.

use anyhow::{Context, Result};
use serde_json::Value;

/// The search ends when no change by this factor helps.
const FINEST_STEP: f64 = 1.004;

/// Scales the constants at the JSON pointers `free`, one at a time and in ever smaller steps, for the least loss.
/// `limits` has the most for those whose pointers end so.
pub fn descend(
    constants: &mut Value,
    free: &[String],
    limits: &[(&str, f64)],
    loss: impl Fn(&Value) -> Result<f64>,
) -> Result<()> {
    let (mut least, mut step): (f64, f64) = (loss(constants)?, 1.3);
    while step > FINEST_STEP {
        let before = least;
        for (pointer, factor) in free.iter().flat_map(|pointer| [(pointer, step), (pointer, step.recip())]) {
            let mut tried = constants.clone();
            let constant = tried.pointer_mut(pointer).with_context(|| format!("there is no {pointer}"))?;
            let most =
                limits.iter().find(|(end, _)| pointer.ends_with(end)).map_or(f64::MAX, |limit| limit.1);
            let scaled = most.min(constant.as_f64().unwrap_or(0.0) * factor);
            *constant = format!("{scaled:.2e}").parse::<f64>()?.into();
            let found = loss(&tried)?;
            // A gain that small is noise, and would let a constant that no row depends on drift.
            if found < least - 2e-5 {
                (*constants, least) = (tried, found);
            }
        }
        if least == before {
            step = step.sqrt();
        }
    }
    Ok(())
}
