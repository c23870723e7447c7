//! Which caveats matter to a verdict, and their order.

use std::collections::HashSet;

use vramscope_report::{Caveat, CaveatKind, Run};

/// The caveats that could change a run's verdict.
///
/// For a run that did not finish, only those count that could explain the failure away. For example, it would
/// not fit any better for having been stopped early.
pub fn decisive_caveats(run: &Run) -> impl Iterator<Item = &Caveat> {
    run.caveats.iter().filter(|caveat| {
        let could_explain_failure = matches!(
            caveat.kind,
            CaveatKind::UnknownValue
                | CaveatKind::Avoidable
                | CaveatKind::OtherProcesses
                | CaveatKind::Environment
        );
        caveat.decisive && (run.verdict.finished() || could_explain_failure)
    })
}

/// Puts the gravest first, and drops repeats. Floats that were read get one note between them.
pub fn tidy_caveats(caveats: &mut Vec<Caveat>) {
    let mut seen = HashSet::new();
    caveats.sort_by_key(|caveat| caveat.kind);
    caveats.retain(|caveat| match caveat.kind {
        CaveatKind::UnknownFloat => seen.insert(Caveat::new(caveat.kind, "")),
        _ => seen.insert(caveat.clone()),
    });
}
