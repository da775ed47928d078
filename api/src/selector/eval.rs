//! Three-valued evaluation: `None` is SQL's NULL, and its unknown.

use super::{
    dialect::Dialect,
    expr::{Comparison, Expr},
    field::Candidate,
    value::Value,
};
use crate::v1::header_value;

/// What an expression is evaluated against.
pub(super) struct Scope<'a> {
    pub message: &'a Candidate<'a>,
    pub dialect: Dialect,
    /// Whether this is within an [`Expr::Converting`].
    pub converts: bool,
}

impl<'a> Scope<'a> {
    pub fn truth(&self, expr: &'a Expr) -> Option<bool> {
        match self.value(expr)? {
            Value::Flag(flag) => Some(flag),
            Value::Text(text) if self.converts => flag_in(text),
            _ => None,
        }
    }

    fn value(&self, expr: &'a Expr) -> Option<Value<'a>> {
        let of = |expr| self.value(expr);
        let flag = match expr {
            Expr::Integer(integer) => return Some(Value::Integer(*integer)),
            Expr::Number(number) => return Some(Value::Number(*number)),
            Expr::Text(text) => return Some(Value::Text(text)),
            Expr::Header(name) => return self.header(name)?,
            Expr::Field(field) => {
                return self.header(field.name()).unwrap_or_else(|| field.read(self.message));
            }
            Expr::Arithmetic(first, rest) => {
                let operand = |expr| Some(self.beside(of(expr)?, &Value::Integer(0)));
                return rest.iter().try_fold(operand(first)?, |left, (sign, right)| {
                    self.arithmetic(&left, *sign, &operand(right)?)
                });
            }
            Expr::Flag(flag) => *flag,
            Expr::Not(inner) => !self.truth(inner)?,
            Expr::All(parts) => decide(parts.iter().map(|part| self.truth(part)), false)?,
            Expr::Any(parts) => decide(parts.iter().map(|part| self.truth(part)), true)?,
            Expr::Converting(inner) => Self { converts: true, ..*self }.truth(inner)?,
            Expr::Compare(sides, how) => self.compare(&of(&sides[0])?, *how, &of(&sides[1])?),
            Expr::In(tested, list) => {
                let tested = of(tested)?;
                let equals = |item| Some(self.compare(&tested, Comparison::Equal, &of(item)?));
                decide(list.iter().map(equals), true)?
            }
            Expr::Like(tested, like) => of(tested)?.any_text(|it| like.matches(it)) == Some(true),
            Expr::IsNull(tested) => of(tested).is_none(),
        };
        Some(Value::Flag(flag))
    }

    /// `Some(None)` for a header that has no value.
    fn header(&self, name: &str) -> Option<Option<Value<'a>>> {
        let header = self.message.properties.headers.get(name)?;
        Some(header.value.as_ref().map(|value| match value {
            header_value::Value::Text(text) => Value::Text(text),
            header_value::Value::Integer(integer) => Value::Integer(*integer),
            header_value::Value::Number(number) => Value::Number(*number),
            header_value::Value::Flag(flag) => Value::Flag(*flag),
            header_value::Value::Binary(_) => Value::Mismatch,
        }))
    }

    /// What a value is read as, where it meets the other.
    fn beside<'v>(&self, value: Value<'v>, other: &Value) -> Value<'v> {
        let converted = match (&value, other) {
            _ if !self.converts => None,
            (Value::Text(text), Value::Flag(_)) => flag_in(text).map(Value::Flag),
            (Value::Text(text), Value::Integer(_) | Value::Number(_)) => {
                let number = || text.parse().ok().filter(|it: &f64| it.is_finite());
                text.parse().ok().map(Value::Integer).or_else(|| number().map(Value::Number))
            }
            _ => None,
        };
        converted.unwrap_or(value)
    }

    /// As in Java, so two integers give an integer. Unknown on overflow, and on dividing an
    /// integer by zero.
    fn arithmetic(&self, left: &Value, sign: char, right: &Value) -> Option<Value<'a>> {
        if let (&Value::Integer(left), &Value::Integer(right)) = (left, right) {
            return Some(Value::Integer(match sign {
                '+' => left.checked_add(right)?,
                '-' => left.checked_sub(right)?,
                '*' => left.checked_mul(right)?,
                '%' => left.checked_rem(right)?,
                _ => left.checked_div(right)?,
            }));
        }
        let Some((left, right)) = left.number().zip(right.number()) else {
            return (self.dialect == Dialect::Jms).then_some(Value::Mismatch);
        };
        Some(Value::Number(match sign {
            '+' => left + right,
            '-' => left - right,
            '*' => left * right,
            '%' => left % right,
            _ => left / right,
        }))
    }

    /// As in JMS, values of unlike types compare as false, even with `<>`, and only numbers have
    /// an order.
    fn compare(&self, left: &Value, how: Comparison, right: &Value) -> bool {
        if self.converts {
            let (left, right) =
                (self.beside(left.clone(), right), self.beside(right.clone(), left));
            return Self { converts: false, ..*self }.compare(&left, how, &right);
        }
        let unordered = |is_equal: Option<bool>| match how {
            Comparison::Equal => is_equal == Some(true),
            Comparison::NotEqual => is_equal == Some(false),
            _ => false,
        };
        let order = match (left, right) {
            (Value::Integer(left), Value::Integer(right)) => left.cmp(right),
            (Value::Flag(left), Value::Flag(right)) => return unordered(Some(left == right)),
            (Value::Text(text), other) | (other, Value::Text(text)) => {
                return unordered(other.any_text(|it| it == *text));
            }
            (Value::Name(left), Value::Name(right)) => return unordered(Some(left == right)),
            _ => match left.number().zip(right.number()).map(|(a, b)| a.partial_cmp(&b)) {
                Some(Some(order)) => order,
                // NaN differs from every number.
                Some(None) if self.dialect == Dialect::Jms => return unordered(Some(false)),
                _ => return false,
            },
        };
        match how {
            Comparison::Equal => order.is_eq(),
            Comparison::NotEqual => order.is_ne(),
            Comparison::Less => order.is_lt(),
            Comparison::LessOrEqual => order.is_le(),
            Comparison::Greater => order.is_gt(),
            Comparison::GreaterOrEqual => order.is_ge(),
        }
    }
}

fn flag_in(text: &str) -> Option<bool> {
    text.to_ascii_lowercase().parse().ok()
}

/// OR when `decisive` is true, and AND when it is false.
fn decide(parts: impl IntoIterator<Item = Option<bool>>, decisive: bool) -> Option<bool> {
    let mut result = Some(!decisive);
    for part in parts {
        match part {
            Some(flag) if flag == decisive => return part,
            Some(_) => {}
            None => result = None,
        }
    }
    result
}
