//! Gives a number to each nftables chain and set, so that parsed rules can refer to them by index and not by name.

use std::collections::HashMap;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Table {
    /// An `NFPROTO_` constant.
    pub(crate) family: i32,
    pub(crate) name: String,
}

/// Gives each name the next number when it is first seen.
#[derive(Default)]
pub(crate) struct Names {
    numbers: HashMap<(Table, String), usize>,
    names: Vec<(Table, String)>,
}

impl Names {
    pub(crate) fn number(&mut self, table: &Table, name: &str) -> usize {
        *self.numbers.entry((table.clone(), name.into())).or_insert_with_key(|key| {
            self.names.push(key.clone());
            self.names.len() - 1
        })
    }

    pub(crate) fn find(&self, table: &Table, name: &str) -> Option<usize> {
        self.numbers.get(&(table.clone(), name.into())).copied()
    }

    pub(crate) fn name(&self, number: usize) -> (&Table, &str) {
        let (table, name) = &self.names[number];
        (table, name)
    }

    pub(crate) fn count(&self) -> usize {
        self.names.len()
    }
}
