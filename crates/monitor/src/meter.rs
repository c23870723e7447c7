//! What this process holds on a card, even where a container shows it under another id.

use std::process;

use vramscope_report::Bytes;

use crate::{Driver, Process};

pub struct Meter {
    uuid: String,
    /// The processes that were on the card before this one was; `None` if NVML failed to list them.
    earlier: Option<Vec<u32>>,
    /// This process's id in the driver's list, once that is known.
    listed_as: Option<u32>,
}

impl Meter {
    /// It is best made before the process has a context on the card.
    pub fn new(uuid: String, has_context: bool) -> Self {
        let earlier = if has_context { Some(Vec::new()) } else { listed(&uuid) };
        let earlier = earlier.map(|listed| listed.iter().map(|process| process.pid).collect());
        Self { uuid, earlier, listed_as: None }
    }

    /// All that the process holds, if the driver shows that. It must have a context on the card by now.
    /// `reserved` is its allocator's part.
    pub fn read(&mut self, reserved: Bytes) -> Option<Bytes> {
        self.find_own(listed(&self.uuid)?, reserved)
    }

    fn find_own(&mut self, mut listed: Vec<Process>, reserved: Bytes) -> Option<Bytes> {
        // The process holds a context too, so an entry with no more than this is another's, or is wrong.
        listed.retain(|process| process.used > Some(reserved));
        let own = self.listed_as.or_else(|| self.identify(&listed))?;
        self.listed_as = Some(own);
        listed.iter().find(|process| process.pid == own)?.used
    }

    /// In a container the list has the host's ids. If just one process has joined the card, it is this one.
    fn identify(&self, listed: &[Process]) -> Option<u32> {
        let mut ids: Vec<_> = listed.iter().map(|process| process.pid).collect();
        if ids.contains(&process::id()) {
            return Some(process::id());
        }
        let earlier = self.earlier.as_ref()?;
        ids.retain(|id| !earlier.contains(id));
        ids.pop().filter(|_| ids.is_empty())
    }
}

fn listed(uuid: &str) -> Option<Vec<Process>> {
    Driver::shared().and_then(|driver| driver.compute_processes(uuid)).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Higher than any real id.
    const HOST: u32 = 1 << 23;

    fn read(meter: &mut Meter, listed: &[(u32, u64)], reserved: u64) -> Option<Bytes> {
        let process = |&(id, gib)| Process { pid: HOST + id, used: Some(Bytes::gib(gib)), command: None };
        meter.find_own(listed.iter().map(process).collect(), Bytes::gib(reserved))
    }

    #[test]
    fn a_hidden_process_is_named_only_when_it_can_be_no_other() {
        let mut meter = Meter { uuid: String::new(), earlier: Some(vec![HOST + 1]), listed_as: None };
        assert_eq!(read(&mut meter, &[(1, 9)], 0), None);
        assert_eq!(read(&mut meter, &[(1, 9), (2, 1), (3, 1)], 0), None);
        assert_eq!(read(&mut meter, &[(1, 9), (2, 1), (3, 5)], 4), Some(Bytes::gib(5)));
        assert_eq!(read(&mut meter, &[(1, 9), (2, 7), (3, 6)], 4), Some(Bytes::gib(6)));
        assert_eq!(read(&mut meter, &[(2, 7), (3, 0)], 4), None);
    }

    #[test]
    fn a_failed_listing_does_not_make_the_card_look_empty() {
        let mut meter = Meter::new("no such card".into(), false);
        assert_eq!(read(&mut meter, &[(1, 9)], 0), None);
    }
}
