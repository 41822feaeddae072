string name
string data_type
bool is_available
bool is_claimed
