//! Managed memory, which has what is left of a card, and is otherwise in the host's RAM.

use vramscope_record::CardUsage;
use vramscope_report::{Bytes, Device, Managed};

/// As it would be on a card with room for it.
pub fn before_spilling(peaks: CardUsage) -> Option<Managed> {
    let on_card = Bytes(peaks.with_managed - peaks.total);
    (peaks.managed > 0).then_some(Managed { peak: Bytes(peaks.managed), on_card, on_host: Bytes::ZERO })
}

/// Moves to the host what the card has no room for. Processes that share the card give way in proportion.
pub fn spill(device: &mut Device) {
    let own = device.managed_on_card();
    let all = own + device.neighbours.unwrap_or_default().managed;
    let spilled = device.excess().unwrap_or_default().min(all);
    let share = (u128::from(spilled.0) * u128::from(own.0)).checked_div(all.0.into());
    let on_host = Bytes(share.unwrap_or(0) as u64);
    if let Some(managed) = &mut device.managed {
        (managed.on_card, managed.on_host) = (own.saturating_sub(on_host), on_host);
    }
    if let Some(others) = &mut device.neighbours {
        others.managed = others.managed.saturating_sub(spilled.saturating_sub(on_host));
    }
}

#[cfg(test)]
mod tests {
    use vramscope_report::Neighbours;

    use super::*;

    #[test]
    fn processes_on_one_card_spill_in_proportion() {
        let peaks = CardUsage { total: 4, managed: 6, with_managed: 10, ..CardUsage::default() };
        let mut device = Device {
            capacity: Some(Bytes(10)),
            peak_reserved: Some(Bytes(4)),
            managed: before_spilling(peaks),
            neighbours: Some(Neighbours { managed: Bytes(3), ..Neighbours::default() }),
            ..Device::default()
        };
        spill(&mut device);
        assert_eq!((device.managed_on_card(), device.managed_on_host()), (Bytes(4), Bytes(2)));
        assert_eq!(device.taken(), device.capacity);
    }
}
