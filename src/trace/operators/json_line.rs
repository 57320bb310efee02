//! The keys of one line of an operator trace, parsed in place.

use std::borrow::Cow;
use std::fmt;

use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;
use smallvec::SmallVec;

use crate::trace::input::no_memory;

/// A value that is parsed where it is to stay. Returning a whole line costs a tenth of the reading.
pub(super) trait Slot<'a>: Default {
    fn fill<D: Deserializer<'a>>(&mut self, json: D) -> Result<(), D::Error>;
}

struct Fill<'s, T>(&'s mut T);

impl<'a, T: Slot<'a>> DeserializeSeed<'a> for Fill<'_, T> {
    type Value = ();

    fn deserialize<D: Deserializer<'a>>(self, json: D) -> Result<(), D::Error> {
        self.0.fill(json)
    }
}

/// Declares a JSON object whose keys are optional, come in any order and letter case, and may be
/// among others. serde's derive matches case exactly, and would skip `ALIAS_OF` as an extra key.
macro_rules! object {
    ($name:ident, $expecting:literal, { $($key:ident: $value:ty),* $(,)? }) => {
        #[derive(Default)]
        pub(super) struct $name<'a> {
            $(pub $key: $value),*
        }

        impl<'a> Slot<'a> for $name<'a> {
            fn fill<D: Deserializer<'a>>(&mut self, json: D) -> Result<(), D::Error> {
                json.deserialize_map(self)
            }
        }

        impl<'a> Visitor<'a> for &mut $name<'a> {
            type Value = ();

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str($expecting)
            }

            fn visit_map<M: MapAccess<'a>>(self, mut map: M) -> Result<(), M::Error> {
                $(let mut $key = false;)*
                while let Some(key) = map.next_key::<Text<'a>>()? {
                    let key: &str = &key;
                    $(if key.eq_ignore_ascii_case(stringify!($key)) {
                        if std::mem::replace(&mut $key, true) {
                            return Err(de::Error::duplicate_field(stringify!($key)));
                        }
                        map.next_value_seed(Fill(&mut self.$key))?;
                        continue;
                    })*
                    map.next_value::<IgnoredAny>()?;
                }
                Ok(())
            }
        }
    };
}

// The ignored keys are likely misspellings, which the reader refuses.
object!(Line, "an operator as an object", {
    op: Option<Text<'a>>,
    inputs: List<Text<'a>, 4>,
    outputs: List<Described<'a>, 1>,
    cost_ns: Option<Cost>,
    input: Option<IgnoredAny>,
    output: Option<IgnoredAny>,
});

// Older traces may have a `role` of their own, of any type.
object!(Described, "an output as an object with name, shape and dtype", {
    name: Option<Text<'a>>,
    shape: List<Extent, 4>,
    dtype: Option<Text<'a>>,
    alias_of: Option<Text<'a>>,
    device: Option<Text<'a>>,
    mutates: Option<bool>,
    role: Option<Value>,
    alias: Option<IgnoredAny>,
    aliasof: Option<IgnoredAny>,
});

/// A value small enough to be parsed as usual.
trait Small {}

impl<T> Small for Option<T> {}
impl Small for Text<'_> {}
impl Small for Extent {}

impl<'a, T: Small + Default + Deserialize<'a>> Slot<'a> for T {
    fn fill<D: Deserializer<'a>>(&mut self, json: D) -> Result<(), D::Error> {
        T::deserialize(json).map(|value| *self = value)
    }
}

/// A string without stray spaces, borrowed from the line unless it has escapes.
#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(super) struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl std::ops::Deref for Text<'_> {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        self.0.trim_ascii()
    }
}

/// An array that allocates only beyond `N` items.
#[derive(Default)]
pub(super) struct List<T, const N: usize> {
    pub items: SmallVec<[T; N]>,
    /// Its key was there, and not `null`.
    pub given: bool,
}

impl<'a, T: Slot<'a>, const N: usize> Slot<'a> for List<T, N> {
    fn fill<D: Deserializer<'a>>(&mut self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'a, T: Slot<'a>, const N: usize> Visitor<'a> for &mut List<T, N> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<S: SeqAccess<'a>>(self, mut items: S) -> Result<(), S::Error> {
        self.given = true;
        loop {
            let mut item = T::default();
            if items.next_element_seed(Fill(&mut item))?.is_none() {
                return Ok(());
            }
            self.items.try_reserve(1).map_err(|error| de::Error::custom(no_memory(error)))?;
            self.items.push(item);
        }
    }
}

/// A number that is not negative. One with a fraction is rounded if `ROUND`, and refused otherwise.
#[derive(Default)]
pub(super) struct Number<const ROUND: bool>(pub u64);
type Extent = Number<false>;
type Cost = Number<true>;

impl<'a, const ROUND: bool> Deserialize<'a> for Number<ROUND> {
    fn deserialize<D: Deserializer<'a>>(json: D) -> Result<Self, D::Error> {
        json.deserialize_u64(Self(0))
    }
}

impl<const ROUND: bool> Visitor<'_> for Number<ROUND> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if ROUND { "nanoseconds from 0 up" } else { "a dimension: a whole number below 2^64" })
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self, E> {
        Ok(Self(number))
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self, E> {
        let exact = 0.0..=(1u64 << f64::MANTISSA_DIGITS) as f64;
        if exact.contains(&number) && (ROUND || number.fract() == 0.0) {
            return Ok(Self(number.round() as u64));
        }
        Err(E::invalid_value(de::Unexpected::Float(number), &self))
    }
}
