//! Podman's version, which decides which configuration files it reads and which settings it knows.

/// Major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(u32, u32);

impl Version {
    pub const V5: Self = Self(5, 0);
    pub const V5_7: Self = Self(5, 7);
    pub const V6: Self = Self(6, 0);

    /// Parses the output of `podman --version`.
    pub fn parse(printed: &str) -> Option<Self> {
        let mut numbers = printed.split_once(" version ")?.1.split('.').map(str::parse);
        Some(Self(numbers.next()?.ok()?, numbers.next()?.ok()?))
    }
}

/// The version that is assumed if the real one cannot be found out.
impl Default for Version {
    fn default() -> Self {
        Self::V5
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_by_number() {
        assert!(Version::parse("podman version 5.10.2\n") > Some(Version::V5_7));
        assert_eq!(Version::parse("podman version 6.0.0-rc1"), Some(Version::V6));
        assert_eq!(Version::parse("podman version"), None);
    }
}
