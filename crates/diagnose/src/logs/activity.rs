//! What a program was doing when it ran out, from the functions and the source lines in its traceback.

use std::sync::LazyLock;

use regex::Regex;
use vramscope_report::Activity;

/// How much compact text before an error is taken for the inner end of its traceback.
pub const TRACEBACK: usize = 1500;

/// For compact text, in which "in forward" is `inforward`.
const SIGNS: [(Activity, &str); 9] = [
    (Activity::GraphNetwork, r"into_dense_adj|inpropagate|self\.propagate\("),
    (
        Activity::Evaluation,
        r"in(?:nested_concat|torch_pad_and_concatenate|distributed_concat)|cat\((?:all_)?(?:preds|predictions)[,)]",
    ),
    (
        Activity::Loss,
        r"in(?:fixed_)?cross_entropy|inForCausalLMLoss|in(?:selective_)?log_softmax|logits\.float\(\)|self\.lm_head\(|shift_logits=",
    ),
    (
        Activity::Attention,
        r"in(?:eager)?_attention|inget_attention_scores|matmul\(q(?:uery\w*)?,k|(?:attn_weights|attention_scores|attention_probs)=",
    ),
    (Activity::Sdpa, r"scaled_dot_product_attention\("),
    (Activity::Unpacking, r"Decompressingmodel:[0-9]+%|in_?(?:decompress|unpack_fp4|convert_moe_packed)"),
    (Activity::Optimizer, r"in_init_group|in_(?:multi|single)_tensor_adam|exp_avg(?:_sq)?.\]="),
    (
        Activity::Checkpoint,
        r"indefault_restore_location|in_(?:cuda_)?deserialize|optimizer\.load_state_dict\(",
    ),
    (
        Activity::Weights,
        r"in_load_state_dict_into_meta_model|inset_module_tensor_to_device|incaching_allocator_warmup|param_applied=fn\(",
    ),
];

const HEADING: &str = "Traceback(mostrecentcalllast)";
/// It runs the whole model, so it is the cause whatever is further in.
const CAPTURE: &str = "incapture_model";

/// The activity of a run, from the names of the functions on its stack. A run has the split of its peak, which says
/// more than the layer that asked last.
pub fn on_stack(functions: &[String]) -> Option<Activity> {
    use Activity::*;
    let traceback: String = functions.iter().flat_map(|name| ["in", name]).collect();
    of(&traceback, "")
        .filter(|it| matches!(it, Unpacking | Checkpoint | Evaluation | GraphCapture | GraphNetwork))
}

/// The activity in a traceback. `before` and `after` are the compact text on each side of the error's start.
/// Some programs log an error, and then its traceback.
pub fn of(before: &str, after: &str) -> Option<Activity> {
    let near = &before[before.len().saturating_sub(TRACEBACK)..];
    let own = near.rsplit(HEADING).next()?;
    let following = Some(after).filter(|_| !own.contains(".py"));
    let whole = before.rsplit(HEADING).next().into_iter();
    if whole.chain(following).any(|traceback| traceback.contains(CAPTURE)) {
        return Some(Activity::GraphCapture);
    }
    innermost(own).or_else(|| innermost(following?))
}

fn innermost(traceback: &str) -> Option<Activity> {
    static PATTERNS: LazyLock<[(Activity, Regex); 9]> =
        LazyLock::new(|| SIGNS.map(|(activity, sign)| (activity, super::regex(sign))));
    let last = |(activity, sign): &(Activity, Regex)| {
        // A progress bar that got to its end is of work that is over.
        let found = sign.find_iter(traceback).last().filter(|found| !found.as_str().ends_with(":100%"))?;
        Some((found.start(), *activity))
    };
    PATTERNS.iter().filter_map(last).max_by_key(|(offset, _)| *offset).map(|(_, activity)| activity)
}
