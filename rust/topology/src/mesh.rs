//! Parallel ranks, as a function of the global rank.

use crate::error::{Error, bail, quoted};

/// Launchers own the variables that dimensions of these names would set.
const RESERVED: [&str; 6] = ["local", "group", "role", "node", "pmi", "pmix"];

/// Named dimensions, of which the last varies fastest, as in a `DeviceMesh`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mesh(Vec<(String, usize)>);

/// A rank's index along one dimension.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Coordinate {
    /// The dimension, in lower case.
    pub name: String,
    /// From 0.
    pub rank: usize,
    /// The dimension's size.
    pub size: usize,
}

/// Refuses a name that cannot become `NAME_RANK` and `NAME_WORLD_SIZE`.
pub fn check_dimension_name(name: &str) -> Result<(), Error> {
    let is_word = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    if !is_word {
        bail!("the dimension {} needs a name of letters, digits and _, such as tp", quoted(name));
    }
    if RESERVED.contains(&name.to_ascii_lowercase().as_str()) {
        let variable = format!("{}_RANK", name.to_ascii_uppercase());
        bail!("the dimension {name} would overwrite the launcher's {variable}. Rename it");
    }
    Ok(())
}

impl Mesh {
    /// Parses `pp=2,dp=-1,tp=2`, where -1 stands for what is left of `world_size`.
    pub fn parse(text: &str, world_size: usize) -> Result<Self, Error> {
        let mesh = format!("the mesh {}", quoted(text));
        let mut dimensions = Vec::<(String, Option<usize>)>::new();
        for entry in text.split(',') {
            let Some((name, size)) = entry.split_once('=') else {
                bail!("{mesh} has {} in place of name=size, as in pp=2,dp=-1", quoted(entry));
            };
            check_dimension_name(name.trim())?;
            let (name, size) = (name.trim().to_ascii_lowercase(), size.trim());
            if dimensions.iter().any(|(other, _)| *other == name) {
                bail!("{mesh} names {name} twice");
            }
            let size = match size.parse() {
                Ok(size @ 1..) => Some(size),
                _ if size != "-1" => {
                    bail!("{mesh} gives {name} the size {}. Use 1 or more, or -1", quoted(size))
                }
                _ if dimensions.iter().any(|(_, size)| size.is_none()) => {
                    bail!("{mesh} has more than one size of -1")
                }
                _ => None,
            };
            dimensions.push((name, size));
        }
        let mut sizes = dimensions.iter().filter_map(|(_, size)| *size);
        let Some(product) = sizes.try_fold(1, usize::checked_mul) else {
            bail!("{mesh} multiplies to far more than the world size, {world_size}");
        };
        if dimensions.iter().all(|(_, size)| size.is_some()) {
            if product != world_size {
                bail!(
                    "{mesh} multiplies to {product}, but the world size is {world_size}. Change a \
                     size, or make one -1"
                );
            }
        } else if world_size == 0 || !world_size.is_multiple_of(product) {
            bail!(
                "{mesh} multiplies to {product} without its -1, which does not divide the world \
                 size, {world_size}"
            );
        }
        let sized = |(name, size): (_, Option<_>)| (name, size.unwrap_or(world_size / product));
        Ok(Self(dimensions.into_iter().map(sized).collect()))
    }

    /// The index of a global rank along each dimension, in the mesh's order.
    pub fn coordinates(&self, rank: usize) -> Vec<Coordinate> {
        let mut stride: usize = self.0.iter().map(|(_, size)| size).product();
        let coordinate = |(name, size): &(String, usize)| {
            stride /= size;
            Coordinate { name: name.clone(), rank: rank / stride % size, size: *size }
        };
        self.0.iter().map(coordinate).collect()
    }
}
