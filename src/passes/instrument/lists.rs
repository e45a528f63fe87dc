//! Many short lists in one allocation. A large program has millions of them.

use std::ops::Index;

pub struct Lists<T> {
    /// Where each list starts, and where the last one ends.
    bounds: Vec<u32>,
    items: Vec<T>,
}

impl<T> Lists<T> {
    /// With room for that many lists, and as many items.
    pub fn with_capacity(capacity: usize) -> Self {
        let mut bounds = Vec::with_capacity(capacity + 1);
        bounds.push(0);
        Lists { bounds, items: Vec::with_capacity(capacity) }
    }

    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    pub fn push(&mut self, list: impl IntoIterator<Item = T>) {
        self.items.extend(list);
        self.bounds.push(self.items.len() as u32);
    }

    pub fn iter(&self) -> impl Iterator<Item = &[T]> {
        (0..self.len() as u32).map(|index| &self[index])
    }

    pub fn map<U>(&self, change: impl FnMut(&T) -> U) -> Lists<U> {
        Lists { bounds: self.bounds.clone(), items: self.items.iter().map(change).collect() }
    }
}

impl Lists<u32> {
    /// For each key below `count`, the positions at which `keys` has it.
    pub fn positions_by_key(count: usize, keys: impl Iterator<Item = Option<u32>> + Clone) -> Self {
        let mut bounds = vec![0; count + 2];
        keys.clone().flatten().for_each(|key| bounds[key as usize + 2] += 1);
        (1..bounds.len()).for_each(|index| bounds[index] += bounds[index - 1]);
        let mut items = vec![0; bounds[count + 1] as usize];
        // Filling a list moves its bound from its start to its end.
        for (position, key) in (0..).zip(keys).filter_map(|(position, key)| Some((position, key?))) {
            let next = &mut bounds[key as usize + 1];
            items[*next as usize] = position;
            *next += 1;
        }
        bounds.pop();
        Lists { bounds, items }
    }
}

impl<T> Index<u32> for Lists<T> {
    type Output = [T];
    fn index(&self, index: u32) -> &[T] {
        &self.items[self.bounds[index as usize] as usize..self.bounds[index as usize + 1] as usize]
    }
}
