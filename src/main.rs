fn main(){println!("migfit 0.1.0")}
