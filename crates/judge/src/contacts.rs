//! What runs did on the network, for the report.

use std::{collections::BTreeSet, path::Path};

use vramscope_protocol::network::{Attempt, Event};
use vramscope_report::{Caveat, CaveatKind, Run, Verdict};

use crate::{caveats::tidy_caveats, paths::Paths};

/// A program that tries host after host gets a caveat for this many. All are in `contacted`.
const MAX_REFUSALS: usize = 20;

/// What closed the network further than in any dry run.
#[derive(Clone, Copy)]
pub struct Closure {
    pub is_offline: bool,
    /// Whether it was a run that the user did not ask for.
    pub is_second_run: bool,
}

#[derive(Clone, Default)]
pub struct Contacts {
    contacted: BTreeSet<String>,
    sent_to: BTreeSet<String>,
    refusals: Vec<Caveat>,
}

impl Contacts {
    pub fn of(events: Vec<Event>, closure: Closure, mirror: Option<&Path>) -> Self {
        let (mut contacts, paths) = (Self::default(), Paths::new(mirror));
        for event in events {
            match event {
                Event::Read(host) => contacts.contacted.extend([host]),
                Event::Sent(host) => {
                    contacts.contacted.insert(host.clone());
                    contacts.sent_to.insert(host);
                }
                Event::Refused { host, opening, attempt, line } => {
                    let message = refusal(&host, &opening, &attempt, closure);
                    let line = line.and_then(|line| paths.shorten(&line));
                    contacts.refusals.push(Caveat::new(CaveatKind::Environment, message).at(line));
                    contacts
                        .contacted
                        .extend((!closure.is_offline && attempt != Attempt::UnixSocket).then_some(host));
                }
            }
        }
        contacts
    }

    pub fn extend(&mut self, other: Self) {
        self.contacted.extend(other.contacted);
        self.sent_to.extend(other.sent_to);
        self.refusals.extend(other.refusals);
        tidy_caveats(&mut self.refusals);
    }

    /// Call it once the run has its verdict. If there is none, a refusal may be why.
    pub fn describe(&self, run: &mut Run) {
        run.contacted = self.contacted.iter().cloned().collect();
        run.sent_to = self.sent_to.iter().cloned().collect();
        let decisive = run.verdict == Verdict::Unknown;
        run.caveats.extend(
            self.refusals.iter().take(MAX_REFUSALS).map(|caveat| Caveat { decisive, ..caveat.clone() }),
        );
    }
}

fn refusal(host: &str, opening: &str, attempt: &Attempt, closure: Closure) -> String {
    let what = match attempt {
        Attempt::Request(method) if method == "GET" => {
            format!("A WebSocket, or a GET that sends data, to {host}")
        }
        Attempt::Request(method) => format!("An HTTP {method} to {host}"),
        Attempt::Connection(port) => format!("A connection to port {port} of {host}"),
        Attempt::Encrypted => format!("An encrypted connection to {host}"),
        Attempt::Datagram => format!("A datagram to {host}"),
        Attempt::UnixSocket => format!("A connection to the socket {host}"),
    };
    let why = match attempt {
        Attempt::Encrypted => {
            "the guard could not check that it only reads, since a certificate or a cipher was not accepted"
        }
        _ => "a dry run sends nothing but HTTP reads",
    };
    if closure.is_offline {
        format!("{what} was refused, because of --offline.")
    } else if closure.is_second_run {
        format!(
            "{what} was refused in a second run, which vramscope made by itself. --allow-host does not open such a run."
        )
    } else {
        format!("{what} was refused: {why}. To let the program send it anything, add --allow-host {opening}.")
    }
}
