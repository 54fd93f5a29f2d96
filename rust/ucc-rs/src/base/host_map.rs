//! Which ranks of a team share a host.

#[derive(Default)]
pub(crate) struct HostMap {
    /// Each host's ranks, ascending. Hosts are in the order of their first ranks.
    members: Vec<Vec<usize>>,
    /// Each rank's host, and its local rank there.
    locations: Vec<(usize, usize)>,
    /// Each host's first rank, which represents it between hosts.
    pub(crate) leaders: Vec<usize>,
    pub(crate) everyone: Vec<usize>,
    /// The most ranks that a host has.
    pub(crate) most_ranks: usize,
}

impl HostMap {
    /// Puts ranks that have the same label on one host.
    pub(crate) fn new(labels: impl IntoIterator<Item = usize>) -> Self {
        let mut numbers = std::collections::HashMap::new();
        let (mut members, mut locations) = (Vec::<Vec<usize>>::new(), Vec::new());
        for (rank, label) in labels.into_iter().enumerate() {
            let host = *numbers.entry(label).or_insert(members.len());
            members.resize_with(numbers.len(), Vec::new);
            locations.push((host, members[host].len()));
            members[host].push(rank);
        }
        let leaders = members.iter().map(|ranks| ranks[0]).collect();
        let most_ranks = members.iter().map(Vec::len).max().unwrap_or(0);
        Self { members, everyone: (0..locations.len()).collect(), locations, leaders, most_ranks }
    }

    pub(crate) fn count(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn host_of(&self, rank: usize) -> usize {
        self.locations[rank].0
    }

    /// A rank's number among the ranks of its host.
    pub(crate) fn local_rank(&self, rank: usize) -> usize {
        self.locations[rank].1
    }

    /// The local rank of `other`, if it is on `rank`'s host.
    pub(crate) fn local_peer(&self, rank: usize, other: usize) -> Option<usize> {
        (self.host_of(other) == self.host_of(rank)).then(|| self.local_rank(other))
    }

    pub(crate) fn ranks_of(&self, host: usize) -> &[usize] {
        &self.members[host]
    }

    /// The ranks of `rank`'s host, itself included.
    pub(crate) fn local_ranks(&self, rank: usize) -> &[usize] {
        self.ranks_of(self.host_of(rank))
    }

    /// Whether every host has as many ranks as the others.
    pub(crate) fn are_alike(&self) -> bool {
        self.most_ranks * self.count() == self.locations.len()
    }

    pub(crate) fn is_one_rank_each(&self) -> bool {
        self.count() == self.locations.len()
    }
}
