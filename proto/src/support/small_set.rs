//! A set in a sorted slice, for the few members that each of a fleet's many records has. A `BTreeSet` takes room
//! for eleven.

use std::{borrow::Borrow, ops::Deref};

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SmallSet<T>(Box<[T]>);

impl<T> Default for SmallSet<T> {
    fn default() -> Self {
        Self(Box::default())
    }
}

impl<T: Ord> SmallSet<T> {
    pub fn contains<Q: PartialEq + ?Sized>(&self, wanted: &Q) -> bool
    where
        T: Borrow<Q>,
    {
        self.iter().any(|member| member.borrow() == wanted)
    }

    pub fn insert(&mut self, member: T) {
        self.extend([member]);
    }
}

impl<T> Deref for SmallSet<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: Ord> FromIterator<T> for SmallSet<T> {
    fn from_iter<I: IntoIterator<Item = T>>(members: I) -> Self {
        let mut members = Vec::from_iter(members);
        members.sort();
        members.dedup();
        Self(members.into())
    }
}

impl<T: Ord> Extend<T> for SmallSet<T> {
    fn extend<I: IntoIterator<Item = T>>(&mut self, members: I) {
        *self = std::mem::take(&mut self.0).into_iter().chain(members).collect();
    }
}

impl<'a, T> IntoIterator for &'a SmallSet<T> {
    type Item = &'a T;
    type IntoIter = std::slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.0.iter()
    }
}

#[cfg(test)]
#[test]
fn members_are_in_order_and_there_once() {
    let mut set = SmallSet::from_iter([3, 1, 3]);
    set.insert(2);
    set.extend([1, 0]);
    assert_eq!(*set, [0, 1, 2, 3]);
}
