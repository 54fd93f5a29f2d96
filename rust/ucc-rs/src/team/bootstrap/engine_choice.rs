//! How the ranks of a new team agree on an engine. Every rank decides alike, from the same facts.

use serde::{Deserialize, Serialize};

use crate::base::error::{Error, ErrorKind, Result};
use crate::base::settings::Engine;
use crate::fault::roster::Roster;

/// What a rank asks for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct EngineConfig {
    pub(crate) engine: Engine,
    pub(crate) is_deterministic: bool,
}

impl EngineConfig {
    /// What all ranks ask for. It is an error if they differ.
    pub(crate) fn common(roster: &Roster, configs: &[Self]) -> Result<Self> {
        let Some(odd) = configs.iter().position(|&config| config != configs[0]) else {
            return Ok(configs[0]);
        };
        let side = |rank: usize| {
            let Self { engine, is_deterministic } = configs[rank];
            let (who, flag) = (roster.label(rank), u8::from(is_deterministic));
            format!("{who} has UCC_RS_ENGINE={engine} and UCC_RS_DETERMINISTIC={flag}")
        };
        let cure = "Set them, or the group's options, alike everywhere.";
        let message = format!("{}, but {}. {cure}", side(0), side(odd));
        Err(Error::new(ErrorKind::Mismatch, message))
    }

    /// Why libucc is not even tried on a rank, if it is not.
    pub(crate) fn rules_out_libucc(self) -> Option<&'static str> {
        match self.engine {
            Engine::Native => Some("the native engine was asked for"),
            _ if self.is_deterministic => Some("deterministic results were asked for"),
            Engine::Auto => Some("the native engine is the default, over TCP and RDMA alike"),
            Engine::Ucc => None,
        }
    }

    /// Why the team does without libucc, given each rank's reason if it has one.
    pub(crate) fn reason_for_native(
        self,
        roster: &Roster,
        reasons: &[Option<&str>],
    ) -> Result<Option<String>> {
        let lacking = Vec::from_iter((0..reasons.len()).filter(|&rank| reasons[rank].is_some()));
        let Some(reason) = reasons.iter().flatten().next() else { return Ok(None) };
        let is_wanted = self.engine == Engine::Ucc && !self.is_deterministic;
        if lacking.len() < reasons.len() {
            let reason =
                format!("libucc is not in use on {}: {reason}", roster.label_all(&lacking));
            if is_wanted && roster.rank == 0 {
                log::warn!("all ranks use the native engine, because {reason}");
            }
            Ok(Some(reason))
        } else if is_wanted {
            let message = format!(
                "UCC_RS_ENGINE=ucc needs libucc, which no rank has. Install it (conda-forge's `ucc`) \
                 and name its prefix in UCC_RS_LIBRARY_PATH, or use the engine `auto`. {reason}"
            );
            Err(Error::new(ErrorKind::System, message))
        } else {
            Ok(Some((*reason).to_owned()))
        }
    }
}
