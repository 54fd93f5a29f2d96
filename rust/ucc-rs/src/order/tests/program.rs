//! Random programs of collectives and callbacks, which every simulated rank runs.

use fastrand::Rng;

/// Calls and callbacks are numbered together, in the order in which NCCL would begin them.
pub(super) type Label = usize;

#[derive(Clone, Debug)]
pub(super) enum Op {
    Post {
        call: Label,
        group: usize,
        is_foreign: bool,
    },
    /// `get_future`, straight away followed by an unseen callback, which may be empty.
    GetFuture {
        call: Label,
        unseen: Vec<Op>,
    },
    /// Attaches `callback` to the future of a call or of another callback, and straight away a
    /// foreign callback to the result.
    Then {
        callback: Label,
        parent: Label,
        body: Vec<Op>,
        foreign: Vec<Op>,
        only_on: Option<usize>,
    },
    /// Waits for a future, or for a call that has none.
    CallbackWait {
        label: Label,
        is_visible: bool,
    },
}

/// What a program may do.
#[derive(Clone, Copy, Default)]
pub(super) struct Shape {
    pub(super) program_groups: &'static [usize],
    pub(super) callback_groups: &'static [usize],
    pub(super) has_unseen: bool,
    pub(super) waits_for_later_calls: bool,
}

pub(super) struct Writer<'a> {
    rng: &'a mut Rng,
    shape: Shape,
    labels: usize,
    /// Every call, in NCCL's order.
    pub(super) calls: Vec<Label>,
}

impl<'a> Writer<'a> {
    pub(super) fn new(rng: &'a mut Rng, shape: Shape) -> Self {
        Self { rng, shape, labels: 0, calls: Vec::new() }
    }

    pub(super) fn program(&mut self) -> Vec<Op> {
        let mut ops = self.block(0, Vec::new());
        if self.shape.waits_for_later_calls {
            // A fresh future, so that the program cannot be waiting for this callback.
            let (root, post_root) = self.post(0);
            let callback = self.label();
            let (is_visible, sibling) = (self.rng.bool(), self.label());
            let sibling_body =
                Vec::from_iter((is_visible && self.rng.bool()).then(|| self.post(1).1));
            // Until the later call is posted, nobody can see what the callback waits for.
            let between = if sibling_body.is_empty() { self.block(0, Vec::new()) } else { vec![] };
            let (later, post_later) = self.post(0);
            let mut body = vec![Op::CallbackWait { label: later, is_visible }];
            let only_on = self.rng.bool().then(|| self.rng.usize(..2));
            body.extend(only_on.is_none().then(|| self.post(1).1));
            ops.extend([post_root, Op::GetFuture { call: root, unseen: Vec::new() }]);
            let then = |callback, body, only_on| Op::Then {
                callback,
                parent: root,
                body,
                foreign: Vec::new(),
                only_on,
            };
            ops.extend([then(callback, body, only_on), then(sibling, sibling_body, None)]);
            ops.extend(between.into_iter().chain([post_later]));
            ops.extend(self.block(0, Vec::new()));
        }
        ops
    }

    fn label(&mut self) -> Label {
        self.labels += 1;
        self.labels
    }

    fn post(&mut self, depth: usize) -> (Label, Op) {
        let Shape { program_groups, callback_groups, .. } = self.shape;
        let groups = if depth == 0 { program_groups } else { callback_groups };
        let (call, group) = (self.label(), groups[self.rng.usize(..groups.len())]);
        self.calls.push(call);
        (call, Op::Post { call, group, is_foreign: false })
    }

    /// What an unseen callback posts.
    fn unseen(&mut self, depth: usize, is_foreign: bool) -> Vec<Op> {
        let count = self.rng.usize(..=2) * usize::from(self.shape.has_unseen);
        let mark = |op| match op {
            Op::Post { call, group, .. } => Op::Post { call, group, is_foreign },
            other => other,
        };
        (0..count).map(|_| mark(self.post(depth).1)).collect()
    }

    /// `futures` are those that the block can name.
    fn block(&mut self, depth: usize, mut futures: Vec<Label>) -> Vec<Op> {
        let (mut ops, mut bare_calls) = (Vec::new(), Vec::new());
        for _ in 0..self.rng.usize(..[16, 6, 4, 2][depth]) {
            let future = self.rng.choice(futures.iter().copied());
            match (self.rng.u8(..10), future, bare_calls.last().copied()) {
                (0..=2, Some(parent), _) if depth < 3 => {
                    let callback = self.label();
                    let only_on = (self.rng.u8(..4) == 0).then(|| self.rng.usize(..2));
                    let (mut body, mut foreign) = (Vec::new(), Vec::new());
                    if only_on.is_none() {
                        body = self.block(depth + 1, futures.clone());
                        foreign = self.unseen(depth, true);
                        futures.push(callback);
                    }
                    ops.push(Op::Then { callback, parent, body, foreign, only_on });
                }
                (3, Some(label), _) | (4, _, Some(label)) => {
                    ops.push(Op::CallbackWait { label, is_visible: self.rng.bool() });
                }
                (5..=7, _, Some(call)) => {
                    let is_foreign = self.rng.bool();
                    let unseen = self.unseen(depth, is_foreign);
                    ops.push(Op::GetFuture { call, unseen });
                    futures.extend(bare_calls.pop());
                }
                _ => {
                    let (call, post) = self.post(depth);
                    ops.push(post);
                    bare_calls.push(call);
                }
            }
        }
        ops
    }
}
