//! NCCL's reductions, by its numbers for types and operations.

const SUM: i32 = 0;
const PRODUCT: i32 = 1;
const MAXIMUM: i32 = 2;
const MINIMUM: i32 = 3;
const AVERAGE: i32 = 4;

pub fn width(data_type: i32) -> usize {
    match data_type {
        4 | 5 | 8 => 8,
        2 | 3 | 7 => 4,
        6 | 9 => 2,
        _ => 1,
    }
}

/// Combines one buffer from each rank. `None` for the narrow floats, and for an operation of the user's.
pub fn reduce(data_type: i32, how: i32, parts: &[&[u8]]) -> Option<Vec<u8>> {
    macro_rules! combine {
        ($number:ty, $add:expr, $multiply:expr) => {{
            let step: fn($number, $number) -> $number = match how {
                SUM | AVERAGE => $add,
                PRODUCT => $multiply,
                MAXIMUM => <$number>::max,
                MINIMUM => <$number>::min,
                _ => return None,
            };
            let mut bytes = Vec::new();
            for start in (0..parts.first()?.len()).step_by(size_of::<$number>()) {
                let values = parts.iter().filter_map(|part| part[start..].first_chunk().copied());
                let total = values.map(<$number>::from_ne_bytes).reduce(step)?;
                let result =
                    if how == AVERAGE { (total as f64 / parts.len() as f64) as $number } else { total };
                bytes.extend(result.to_ne_bytes());
            }
            Some(bytes)
        }};
        ($integer:ty) => {
            combine!($integer, <$integer>::wrapping_add, <$integer>::wrapping_mul)
        };
    }
    match data_type {
        0 => combine!(i8),
        1 => combine!(u8),
        2 => combine!(i32),
        3 => combine!(u32),
        4 => combine!(i64),
        5 => combine!(u64),
        7 => combine!(f32, std::ops::Add::add, std::ops::Mul::mul),
        8 => combine!(f64, std::ops::Add::add, std::ops::Mul::mul),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_combines_the_ranks() {
        let results =
            [SUM, PRODUCT, MAXIMUM, MINIMUM, AVERAGE].map(|how| reduce(1, how, &[&[2, 9], &[4, 1]]).unwrap());
        assert_eq!(results, [[6, 10], [8, 9], [4, 9], [2, 1], [3, 5]]);
        assert_eq!(reduce(6, SUM, &[&[0, 0]]), None);
    }
}
