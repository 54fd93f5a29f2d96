//! Compares signatures between hosts, by recursive doubling of a summary of fixed size.

use super::doubling::doubling;
use super::{Channel, Circle, Wire};
use crate::Buffer;
use crate::parcel::Parcel;
use crate::signature::Signature;

/// What the ranks of an uneven call learn together.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// The sum of the signatures' balances.
    pub(crate) balance: u64,
    /// The longest part of any rank, in bytes.
    pub(crate) longest: u64,
}

impl Totals {
    pub(crate) const BYTES: usize = 16;

    pub(crate) fn plus(self, other: Self) -> Self {
        let balance = self.balance.wrapping_add(other.balance);
        Self { balance, longest: self.longest.max(other.longest) }
    }

    pub(crate) fn write(self, target: Buffer) {
        target.write(&(u128::from(self.balance) << 64 | u128::from(self.longest)).to_le_bytes());
    }

    pub(crate) fn read(source: Buffer) -> Self {
        let both = u128::from_le_bytes(source.read());
        Self { balance: (both >> 64) as u64, longest: both as u64 }
    }
}

/// A rank of the circle and its signature.
pub(crate) type Side = (usize, Signature);

const SIDE_BYTES: usize = 4 + Signature::BYTES;

/// What a run of ranks comes to.
struct Summary {
    /// The first rank, and the first that differs from it. If none does, the first rank again.
    sides: [Side; 2],
    totals: Totals,
}

impl Summary {
    const BYTES: usize = 2 * SIDE_BYTES + Totals::BYTES;

    fn then(self, upper: Self) -> Self {
        let [first, _] = self.sides;
        let mut candidates = [self.sides[1], upper.sides[0], upper.sides[1]].into_iter();
        let odd = candidates.find(|(_, signature)| !signature.matches(first.1));
        Self { sides: [first, odd.unwrap_or(first)], totals: self.totals.plus(upper.totals) }
    }

    fn write(&self, target: Buffer) {
        for (nth, (rank, signature)) in self.sides.iter().enumerate() {
            target.part(nth * SIDE_BYTES, 4).write(&(*rank as u32).to_le_bytes());
            target.part(nth * SIDE_BYTES + 4, Signature::BYTES).write(&signature.to_bytes());
        }
        self.totals.write(target.part(2 * SIDE_BYTES, Totals::BYTES));
    }

    fn read(source: Buffer) -> Self {
        let side = |nth: usize| {
            let rank = u32::from_le_bytes(source.part(nth * SIDE_BYTES, 4).read());
            let signature = source.part(nth * SIDE_BYTES + 4, Signature::BYTES).read();
            (rank as usize, Signature::from_bytes(signature))
        };
        let totals = Totals::read(source.part(2 * SIDE_BYTES, Totals::BYTES));
        Self { sides: [side(0), side(1)], totals }
    }
}

/// The totals of all ranks if their signatures match, or else two that differ.
pub(crate) async fn agree(
    circle: Circle<'_, impl Wire>,
    signature: Signature,
    totals: Totals,
) -> Result<Totals, [Side; 2]> {
    let parcel = Parcel::new(Summary::BYTES);
    let state = parcel.buffer();
    Summary { sides: [(circle.rank, signature); 2], totals }.write(state);
    let merge =
        |target, lower, upper, _| Summary::read(lower).then(Summary::read(upper)).write(target);
    doubling(Circle { channel: Channel::Signatures, ..circle }, state, state, merge).await;
    let Summary { sides: [first, odd], totals } = Summary::read(state);
    if first.1.matches(odd.1) { Ok(totals) } else { Err([first, odd]) }
}
