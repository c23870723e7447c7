//! Traces that were recorded with `skip_actions`, and so lack some of their frees.

use rustc_hash::FxHashSet;

use crate::model::{Action, DeviceRecord, State};

impl DeviceRecord {
    /// With no `free_completed`, takes each `free_requested` for one. With neither, the allocations would add up
    /// to a peak and a leak that never were, so it drops them.
    pub(crate) fn allow_for_skipped_frees(&mut self) {
        if self.events.iter().any(|event| event.action == Action::Free) {
            return;
        }
        let with_action = |action| self.events.iter().filter(move |event| event.action == action);
        let requests = with_action(Action::RequestFree).count();
        if requests > self.blocks().filter(|block| block.state == State::AwaitingFree).count() {
            return self.replace(Action::RequestFree, Action::Free);
        }
        // If nothing was freed, each allocation has an address of its own, and is still there at the end.
        let live: FxHashSet<_> = self.live_blocks().map(|block| block.address).collect();
        let mut seen = FxHashSet::default();
        self.lacks_frees = with_action(Action::Allocate).any(|event| {
            !seen.insert(event.address) || (!self.segments.is_empty() && !live.contains(&event.address))
        });
        if self.lacks_frees {
            self.replace(Action::Allocate, Action::Other);
        }
    }

    fn replace(&mut self, old: Action, new: Action) {
        self.events.iter_mut().filter(|event| event.action == old).for_each(|event| event.action = new);
    }
}
